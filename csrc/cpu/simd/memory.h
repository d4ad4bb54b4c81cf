// Loads and stores that are partial, or that convert between a 16-bit format and float.
#pragma once

#include "core/dtype.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {

// The type in which elements stored as S are computed.
template <class S>
using Widened = std::conditional_t<is_half(dtype_of<S>), float, S>;

template <class T>
RT_INLINE typename Vec<T>::Mask first_lanes(int count) {
  return Vec<T>::lane_numbers() < count;
}

// Reads only `count` elements, fewer than a vector; the other lanes hold `rest`.
template <class T>
RT_INLINE Vec<T> load_partial(const T* source, int count, std::type_identity_t<Vec<T>> rest) {
#if defined(__AVX512F__)
  const __mmask64 bytes = (uint64_t{1} << (count * sizeof(T))) - 1;
  return reinterpret_cast<RawVector<T>>(
      _mm512_mask_loadu_epi8(reinterpret_cast<__m512i>(rest.raw), bytes, source));
#else
#if defined(RT_X86) && defined(__AVX2__)
  if constexpr (sizeof(T) >= 4) {
    const auto wanted = first_lanes<T>(count);
    const __m256i loaded = _mm256_maskload_epi32(reinterpret_cast<const int*>(source),
                                                 reinterpret_cast<__m256i>(wanted.raw));
    return select(wanted, Vec<T>(reinterpret_cast<RawVector<T>>(loaded)), rest);
  }
#endif
  std::memcpy(&rest.raw, source, count * sizeof(T));
  return rest;
#endif
}

template <class T>
RT_INLINE void store_partial(Vec<T> x, T* target, int count) {
  std::memcpy(target, &x.raw, count * sizeof(T));
}

template <class S>
RT_INLINE Vec<Widened<S>> load_widened(const S* source) {
  if constexpr (!is_half(dtype_of<S>)) {
    return Vec<S>::load(source);
  } else {
    RawVector<uint16_t, Vec<float>::kLanes> bits;
    std::memcpy(&bits, source, sizeof(bits));
#if defined(RT_X86) && defined(__AVX2__)
    const auto packed = reinterpret_cast<RawVector<long long, kVectorBytes / 16>>(bits);
    if constexpr (std::is_same_v<S, Float16>) return RT_X86(cvtph, ps)(packed);
    const auto wide = reinterpret_cast<RawVector<uint32_t>>(RT_X86(cvtepu16, epi32)(packed));
#else
    const auto wide = __builtin_convertvector(bits, RawVector<uint32_t>);
#endif
    if constexpr (std::is_same_v<S, BFloat16>)
      return reinterpret_cast<RawVector<float>>(wide << 16);
#if defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(bits));
#else
    Vec<float> result;
    for (int lane = 0; lane < Vec<float>::kLanes; ++lane) result.raw[lane] = source[lane];
    return result;
#endif
  }
}

RT_INLINE void store_narrowed(Vec<float> x, Float16* target) {
#if defined(RT_X86) && defined(__AVX2__)
  const auto bits = RT_X86(cvtps, ph)(x.raw, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(static_cast<void*>(target), &bits, sizeof(bits));
#elif defined(__aarch64__)
  vst1_u16(&target->bits, vreinterpret_u16_f16(vcvt_f16_f32(x.raw)));
#else
  for (int lane = 0; lane < Vec<float>::kLanes; ++lane) target[lane] = Float16(x[lane]);
#endif
}

}  // namespace rt::cpu::RT_ISA
