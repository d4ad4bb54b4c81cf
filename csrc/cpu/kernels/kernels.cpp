#include "cpu/kernels/kernels.h"

#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {

const IsaKernels& kernels() {
  static constexpr VectorKernels instance;
  return instance;
}

float VectorKernels::burn(int64_t operations) const {
  using V = Vec<float>;
  constexpr int kChains = kVectorRegisters * 3 / 4;  // More than the units' latency needs.
  V chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = operations + i;
  const V factor = 1.0f / operations;
  for (int64_t done = 0; done < operations; done += 2 * kChains * V::kLanes) {
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) chains[i] = fma(chains[i], factor, factor);
  }
  V total = 0;
#pragma GCC unroll 24
  for (int i = 0; i < kChains; ++i) total = total + chains[i];
  const volatile float result = sum_lanes(total);  // Keeps the loop from being optimized away.
  return result;
}

}  // namespace rt::cpu::RT_ISA
