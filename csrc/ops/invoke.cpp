#include "ops/invoke.h"

#include "ops/matching.h"

namespace rt::ops {
namespace {

// The kinds of parameter that take this value.
unsigned kinds_of(const Value& value) {
  if (const Scalar* number = std::get_if<Scalar>(&value)) {
    if (number->dtype() == DType::Bool) return kBool;
    return is_float(number->dtype()) ? kFloat : kTakesInt;
  }
  if (std::holds_alternative<Tensor>(value)) return kTensor;
  if (std::holds_alternative<Dims>(value)) return kInts;
  if (std::holds_alternative<std::vector<Tensor>>(value)) return kTensors;
  if (std::holds_alternative<std::string_view>(value)) return kText;
  if (std::holds_alternative<DType>(value)) return kDType;
  if (std::holds_alternative<Generator>(value)) return kGenerator;
  return std::holds_alternative<MemoryFormat>(value) ? kFormat : kNone;
}

std::optional<Call> match(const Signature& signature, std::span<const Value* const> arguments,
                          const std::vector<Keyword>& keywords) {
  Matching<const Value> matching;
  if (!matching.take_positional(signature, arguments)) return std::nullopt;
  for (const auto& [name, value] : keywords) {
    if (!matching.take_keyword(index_of_parameter(signature, name), &value)) return std::nullopt;
  }
  const auto is_of = [](unsigned kinds, const Value* value) { return kinds & kinds_of(*value); };
  if (!matching.is_complete(signature, is_of)) return std::nullopt;

  Call call;
  for (const Parameter& parameter : signature.parameters) {
    const Value* given = matching.objects[call.count];
    Value& value = call.values[call.count++];
    value = given ? *given : *parameter.fallback;
    if (kinds_of(value) == kTakesInt) {
      value = integer_for(parameter.kinds, std::get<Scalar>(value).as<int64_t>());
    }
  }
  return call;
}

void check_tensors(const Op& op, const Call& call) {
  Device* device = nullptr;
  for_each_tensor(call, [&](const Tensor& tensor) {
    if (!tensor.defined()) fail(op.name, " was given an undefined tensor");
    if (device && device != &tensor.device()) fail(op.name, " was given tensors on two devices");
    device = &tensor.device();
    if (!(op.dtypes & only(tensor.dtype())))
      unsupported(op.name, " has no kernel for ", name_of(tensor.dtype()));
  });
  // There is no torch here to be faster.
  const Support support = device ? op.support_on(*device, call) : Support{};
  require_supported(support.answer != Support::No, support.reason);
}

}  // namespace

Result invoke(std::string_view name, const std::vector<Value>& arguments,
              const std::vector<Keyword>& keywords) {
  std::vector<const Value*> positional;
  for (const Value& argument : arguments) positional.push_back(&argument);
  for (const Op* op : overloads_of(name)) {
    const std::optional<Call> call = match(op->signature, positional, keywords);
    if (!call) continue;
    check_tensors(*op, *call);
    Result result = op->run(*call);
    if (std::holds_alternative<std::monostate>(result.value)) result.value = call->values[0];
    return result;
  }
  fail("no signature of ", name, " takes these arguments");
}

Tensor compute(std::string_view name, const std::vector<Value>& arguments,
               const std::vector<Keyword>& keywords) {
  const Result result = invoke(name, arguments, keywords);
  const Tensor* tensor = std::get_if<Tensor>(&result.value);
  if (!tensor || result.indices.defined()) fail(name, " does not give one tensor: use invoke");
  return *tensor;
}

}  // namespace rt::ops
