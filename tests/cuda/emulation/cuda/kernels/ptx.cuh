// Stands in for the file of this name in csrc.
#pragma once

#include "cuda/kernels/launch.cuh"

namespace rt::cuda {

inline constexpr bool kHasTensorCores = true;

template <class Half>
void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
template <class Half>
uint32_t add_pairs(uint32_t a, uint32_t b);

}  // namespace rt::cuda
