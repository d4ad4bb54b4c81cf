// The dtypes of the operations that have no kernel for the half types.
#pragma once

#include "common/op_info.h"

namespace rt::ops {

inline constexpr DTypeSet kWideFloats = only(DType::Float32) | only(DType::Float64);

}  // namespace rt::ops
