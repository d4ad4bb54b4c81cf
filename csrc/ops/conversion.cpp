// Copies, in the same or another dtype and layout.
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

Result convert(const Tensor& input, DType dtype, MemoryFormat format, bool always_copy) {
  const bool suits = format == MemoryFormat::Preserve || format == suggested_format(input);
  if (dtype == input.dtype() && suits && !always_copy) return {};
  return copy_of(input, strides_like(input, format), dtype);
}

// `memory_format` is always the last parameter.
MemoryFormat format_of(const Call& call, MemoryFormat otherwise = MemoryFormat::Preserve) {
  return call.get_or(call.count - 1, otherwise);
}

// Every overload ends in the dtype or a tensor that has it, non_blocking, copy, memory_format.
Result to(const Call& call) {
  const int target = call.count - 4;
  const Tensor* other = call.get_if<Tensor>(target);
  return convert(call.tensor(0),
                 other ? other->dtype() : call.get_or(target, call.tensor(0).dtype()),
                 format_of(call), call.flag(target + 2));
}

template <DType Target>
Result cast_to(const Call& call) {
  return convert(call.tensor(0), Target, format_of(call), false);
}

Result type_as(const Call& call) {
  return convert(call.tensor(0), call.tensor(1).dtype(), MemoryFormat::Preserve, false);
}

Result type(const Call& call) {
  return convert(call.tensor(0), call.get<DType>(1), MemoryFormat::Preserve, false);
}

Result clone(const Call& call) {
  return convert(call.tensor(0), call.tensor(0).dtype(), format_of(call), true);
}

Result contiguous(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Dims strides = format_strides(input.shape(), format_of(call, MemoryFormat::Contiguous));
  if (strides_match(input.shape(), input.strides(), strides)) return {};
  return copy_of(input, strides, input.dtype());
}

Result copy(const Call& call) {
  const Tensor& target = call.tensor(0);
  const Tensor source = call.tensor(1).expand(target.shape());
  if (source.bytes() != target.bytes()) launch(CopyTask{target, source});
  return target;
}

}  // namespace

OpList conversion_ops() {
  // clang-format off
  constexpr const char* kWithFormat = "input: tensor, *, memory_format: format|none = None";
  return {
    {"to", kAnyDType, "input: tensor, dtype: dtype|tensor, non_blocking: bool = False, copy: bool = False, *, memory_format: format|none = None", to},
    {"to", kAnyDType, "input: tensor, device: device|none = None, dtype: dtype|none = None, non_blocking: bool = False, copy: bool = False, *, memory_format: format|none = None", to},
    {"float", kAnyDType, kWithFormat, cast_to<DType::Float32>},
    {"double", kAnyDType, kWithFormat, cast_to<DType::Float64>},
    {"half", kAnyDType, kWithFormat, cast_to<DType::Float16>},
    {"bfloat16", kAnyDType, kWithFormat, cast_to<DType::BFloat16>},
    {"long", kAnyDType, kWithFormat, cast_to<DType::Int64>},
    {"int", kAnyDType, kWithFormat, cast_to<DType::Int32>},
    {"short", kAnyDType, kWithFormat, cast_to<DType::Int16>},
    {"char", kAnyDType, kWithFormat, cast_to<DType::Int8>},
    {"byte", kAnyDType, kWithFormat, cast_to<DType::UInt8>},
    {"bool", kAnyDType, kWithFormat, cast_to<DType::Bool>},
    {"type", kAnyDType, "input: tensor, dtype: dtype, non_blocking: bool = False", type},
    {"type_as", kAnyDType, "input: tensor, other: tensor", type_as},
    {"clone", kAnyDType, kWithFormat, clone},
    {"contiguous", kAnyDType, kWithFormat, contiguous},
    {"copy_", kAnyDType, "input: tensor, other: tensor, non_blocking: bool = False", copy},
  };
  // clang-format on
}

}  // namespace rt::ops
