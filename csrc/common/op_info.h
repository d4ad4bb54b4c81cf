// What a device is told of an operation when it is asked whether it supports it.
#pragma once

#include "core/dtype.h"

namespace rt {

using DTypeSet = unsigned;
constexpr DTypeSet only(DType dtype) { return 1u << static_cast<int>(dtype); }
inline constexpr DTypeSet kFloats =
    only(DType::Float16) | only(DType::BFloat16) | only(DType::Float32) | only(DType::Float64);
inline constexpr DTypeSet kIntegers = only(DType::Int32) | only(DType::Int64) | only(DType::Bool);
inline constexpr DTypeSet kNumbers = kFloats | kIntegers;
inline constexpr DTypeSet kAnyDType = ~0u;

// The files of ops/ and graph/ that define operations.
enum class OpFamily {
  Elementwise,
  Comparison,
  Reduction,
  Normalization,
  Matmul,
  Convolution,
  TransposedConvolution,
  Pooling,
  Recurrent,
  Bag,
  Attention,
  Conversion,
  Creation,
  Indexing,
  Selection,
  Volume,
  Resampling,
  Padding,
  // No torch function is routed to the rest: they are for graphs, quantized weights and training.
  Fused,
  Packed,
  Quantized,
  Gradient,
  Optimizer,
  Composite,
  Metadata,  // Views and sizes, which every device has.
};

struct OpInfo {
  const char* name;
  DTypeSet dtypes;  // What its tensor arguments may be.
  OpFamily family = OpFamily::Elementwise;

  bool is_internal() const { return family >= OpFamily::Fused; }
};

}  // namespace rt
