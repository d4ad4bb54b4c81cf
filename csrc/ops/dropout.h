#pragma once

#include "ops/op.h"

namespace rt::ops {

// Why a torch function's own operation refuses a call with dropout: a graph that holds it must
// leave the random numbers to torch. An eager call goes on to its gradient formula, which draws.
inline constexpr const char* kDrawsRandomNumbers = "random numbers come from torch";

// Sets each of the dense bools in `kept`, in the order of memory, unless dropout drops it.
void draw_kept(const Tensor& kept, double rate, const Generator& generator);

// What dropout multiplies the rest by.
double kept_scale(double rate, DType dtype);

}  // namespace rt::ops
