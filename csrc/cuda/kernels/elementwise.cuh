#pragma once

#include "common/functors.h"
#include "cuda/kernels/map.cuh"

namespace rt::cuda {

// How many inputs a functor takes; 0 if it is not computed in float32.
template <class Functor, DTypeRule Rule>
inline constexpr int kArity = computes_in(Rule, DType::Float32) ? functors::kArity<Functor> : 0;

// Does what it can of an operation in 16-byte accesses, and returns the number of elements done.
uint32_t elementwise_in_packs(ElementwiseOp op, const Walk& walk);

}  // namespace rt::cuda
