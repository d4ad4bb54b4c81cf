#pragma once
#include <array>

#include "common/elementwise_rows.h"

namespace rt::testing {

using Arguments = std::array<double, kMaxArity>;

// An operation's functor on one element, with floats in double precision.
double formula(ElementwiseOp op, DType compute, const Arguments& arguments);

}  // namespace rt::testing
