// Tensors that hold one value or none yet.
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

Tensor filled(Tensor out, std::optional<Scalar> value) {
  require_supported(!value || fits(*value, out.dtype()), "a number does not fit the dtype");
  if (value) launch(CopyTask{out, *value});
  return out;
}

Result fill(const Call& call) {
  const Tensor* value = call.get_if<Tensor>(1);
  if (!value) return filled(call.tensor(0), call.get<Scalar>(1));
  require(value->rank() == 0, "the value has dimensions");
  if (value->bytes() != call.tensor(0).bytes()) launch(CopyTask{call.tensor(0), *value});
  return call.tensor(0);
}

Result zero(const Call& call) { return filled(call.tensor(0), 0); }

// The signatures end in dtype, device, memory_format.
Tensor made_like(const Call& call, std::optional<Scalar> value) {
  const Tensor& input = call.tensor(0);
  const Dims strides = strides_like(input, call.get_or(call.count - 1, MemoryFormat::Preserve));
  const DType dtype = call.get_or(call.count - 3, input.dtype());
  return filled(Tensor::empty(input.device(), input.shape(), strides, dtype), value);
}

// The signatures end in dtype, device.
Tensor made_new(const Call& call, std::optional<Scalar> value) {
  const Tensor& input = call.tensor(0);
  const DType dtype = call.get_or(call.count - 2, input.dtype());
  return filled(Tensor::empty(input.device(), call.get<Dims>(1), dtype), value);
}

}  // namespace

OpList creation_ops() {
  // clang-format off
  constexpr const char* kLike = "input: tensor, *, dtype: dtype|none = None, device: device|none = None, memory_format: format|none = None";
  constexpr const char* kNew = "input: tensor, size: *ints, *, dtype: dtype|none = None, device: device|none = None";
  return {
    {"fill_", kAnyDType, "input: tensor, value: operand", fill},
    {"zero_", kAnyDType, "input: tensor", zero},
    {"empty_like", kAnyDType, kLike, [](const Call& call) { return made_like(call, {}); }},
    {"zeros_like", kAnyDType, kLike, [](const Call& call) { return made_like(call, 0); }},
    {"ones_like", kAnyDType, kLike, [](const Call& call) { return made_like(call, 1); }},
    {"full_like", kAnyDType, "input: tensor, fill_value: number, *, dtype: dtype|none = None, device: device|none = None, memory_format: format|none = None",
     [](const Call& call) { return made_like(call, call.get<Scalar>(1)); }},
    {"new_empty", kAnyDType, kNew, [](const Call& call) { return made_new(call, {}); }},
    {"new_zeros", kAnyDType, kNew, [](const Call& call) { return made_new(call, 0); }},
    {"new_ones", kAnyDType, kNew, [](const Call& call) { return made_new(call, 1); }},
    {"new_full", kAnyDType, "input: tensor, size: ints, fill_value: number, *, dtype: dtype|none = None, device: device|none = None",
     [](const Call& call) { return made_new(call, call.get<Scalar>(2)); }},
  };
  // clang-format on
}

}  // namespace rt::ops
