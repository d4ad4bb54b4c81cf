// Comparisons as bits of an integer, and shuffles of 32-bit lanes.
#pragma once

#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {

// Bit i is lane i.
RT_INLINE uint32_t bits_of(LaneMask<int32_t> mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(reinterpret_cast<__m512i>(mask.raw));
#elif defined(RT_X86)
  return RT_X86(movemask, ps)(reinterpret_cast<RawVector<float> >(mask.raw));
#else
  using V = Vec<int32_t>;
  const V bits = V(mask.raw) & (V(1) << V::lane_numbers());
#if defined(__aarch64__)
  return vaddvq_s32(bits.raw);
#else
  return sum_lanes(bits);
#endif
#endif
}

// bits_of(a < b), which AVX-512 has in one instruction.
RT_INLINE uint32_t bits_of_less(Vec<int32_t> a, Vec<int32_t> b) {
#if defined(__AVX512F__)
  return _mm512_cmplt_epi32_mask(reinterpret_cast<__m512i>(a.raw),
                                 reinterpret_cast<__m512i>(b.raw));
#else
  return bits_of(a < b);
#endif
}

// One more in the lanes where a < b.
RT_INLINE Vec<int32_t> count_if_less(Vec<int32_t> count, Vec<int32_t> a, Vec<int32_t> b) {
#if defined(__AVX512F__)
  return a.raw < b.raw ? count.raw + 1 : count.raw;
#else
  return count.raw - (a.raw < b.raw);
#endif
}

template <class T>
RT_INLINE Vec<T> reverse_lanes(Vec<T> x) {
  return [x]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Vec<T>(__builtin_shufflevector(x.raw, x.raw, (Vec<T>::kLanes - 1 - Lane)...));
  }(std::make_integer_sequence<int, Vec<T>::kLanes>{});
}

// x[0], x[2], x[4], ...
template <class T>
RT_INLINE Vec<T> load_even(const T* x) {
  const Vec<T> low = Vec<T>::load(x), high = Vec<T>::load(x + Vec<T>::kLanes);
  return [=]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Vec<T>(__builtin_shufflevector(low.raw, high.raw, (2 * Lane)...));
  }(std::make_integer_sequence<int, Vec<T>::kLanes>{});
}

}  // namespace rt::cpu::RT_ISA
