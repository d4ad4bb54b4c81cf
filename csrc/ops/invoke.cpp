#include "ops/invoke.h"

namespace rt::ops {
namespace {

unsigned kind_of(const Value& value) {
  if (const Scalar* number = std::get_if<Scalar>(&value)) {
    if (number->dtype() == DType::Bool) return kBool;
    return is_float(number->dtype()) ? kFloat : kInt;
  }
  if (std::holds_alternative<Tensor>(value)) return kTensor;
  if (std::holds_alternative<Dims>(value)) return kInts;
  if (std::holds_alternative<std::vector<Tensor>>(value)) return kTensors;
  if (std::holds_alternative<std::string_view>(value)) return kText;
  if (std::holds_alternative<DType>(value)) return kDType;
  return std::holds_alternative<MemoryFormat>(value) ? kFormat : kNone;
}

std::optional<Call> match(const Signature& signature, const std::vector<Value>& arguments,
                          const std::vector<Keyword>& keywords) {
  if (std::ssize(arguments) > signature.positional) return std::nullopt;
  Call call;
  size_t keywords_used = 0;
  for (const Parameter& parameter : signature.parameters) {
    const Value* given = call.count < std::ssize(arguments) ? &arguments[call.count] : nullptr;
    const auto keyword = std::ranges::find(keywords, parameter.name, &Keyword::first);
    if (!given && keyword != keywords.end()) {
      given = &keyword->second;
      ++keywords_used;
    }
    if (given ? !(kind_of(*given) & parameter.kinds) : !parameter.fallback) return std::nullopt;
    call.values[call.count++] = given ? *given : *parameter.fallback;
  }
  if (keywords_used < keywords.size()) return std::nullopt;
  return call;
}

void check_tensors(const Op& op, const Call& call) {
  const auto check = [&](const Tensor& tensor) {
    if (!tensor.defined()) fail(op.name, " was given an undefined tensor");
    if (!(op.dtypes & only(tensor.dtype()))) {
      fail(op.name, " has no kernel for ", name_of(tensor.dtype()));
    }
  };
  for (int i = 0; i < call.count; ++i) {
    if (const Tensor* tensor = call.get_if<Tensor>(i)) check(*tensor);
    if (const auto* list = call.get_if<std::vector<Tensor>>(i)) std::ranges::for_each(*list, check);
  }
}

}  // namespace

Result invoke(std::string_view name, const std::vector<Value>& arguments,
              const std::vector<Keyword>& keywords) {
  bool known = false;
  for (const Op& op : op_table()) {
    if (op.name != name) continue;
    known = true;
    const std::optional<Call> call = match(op.signature, arguments, keywords);
    if (!call) continue;
    check_tensors(op, *call);
    Result result = op.run(*call);
    if (std::holds_alternative<std::monostate>(result.value)) result.value = call->values[0];
    return result;
  }
  if (known) fail("no signature of ", name, " takes these arguments");
  fail("there is no operation named '", name, "'");
}

Tensor compute(std::string_view name, const std::vector<Value>& arguments,
               const std::vector<Keyword>& keywords) {
  const Result result = invoke(name, arguments, keywords);
  const Tensor* tensor = std::get_if<Tensor>(&result.value);
  if (!tensor || result.indices.defined()) fail(name, " does not give one tensor: use invoke");
  return *tensor;
}

}  // namespace rt::ops
