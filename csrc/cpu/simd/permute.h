#pragma once

#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

// Lane i of the result is lane sources[i] of x, modulo the number of lanes.
template <class T>
RT_INLINE Vec<T> permute_lanes(Vec<T> x, typename Vec<T>::Integers sources) {
#if defined(__clang__)
  typename Vec<T>::Raw moved{};
  for (int lane = 0; lane < Vec<T>::kLanes; ++lane) moved[lane] = x[sources[lane] % Vec<T>::kLanes];
  return moved;
#else
  return __builtin_shuffle(x.raw, sources.raw);
#endif
}

}  // namespace rt::cpu::RT_ISA
