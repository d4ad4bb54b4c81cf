// Operations that the vector extensions cannot express, with each ISA's intrinsics.
#pragma once

#include <cmath>

#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

// RT_X86(sqrt, ps) is _mm512_sqrt_ps, _mm256_sqrt_ps or _mm_sqrt_ps. The emulated AVX-512 ISA,
// which exists for tests, takes the portable branches.
#if defined(__AVX512F__)
#define RT_X86(name, type) _mm512_##name##_##type
#elif defined(RT_EMULATE_AVX512)
#elif defined(__AVX2__)
#define RT_X86(name, type) _mm256_##name##_##type
#elif defined(__x86_64__)
#define RT_X86(name, type) _mm_##name##_##type
#endif

// a * b + c
template <class T>
RT_INLINE Vec<T> fma(Vec<T> a, std::type_identity_t<Vec<T>> b, std::type_identity_t<Vec<T>> c) {
#if defined(RT_X86) && defined(__FMA__)
  if constexpr (std::is_same_v<T, float>) return RT_X86(fmadd, ps)(a.raw, b.raw, c.raw);
  if constexpr (std::is_same_v<T, double>) return RT_X86(fmadd, pd)(a.raw, b.raw, c.raw);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<T, float>) return vfmaq_f32(c.raw, a.raw, b.raw);
  if constexpr (std::is_same_v<T, double>) return vfmaq_f64(c.raw, a.raw, b.raw);
#else
  if constexpr (std::is_floating_point_v<T> && kHasFusedMultiplyAdd) {
    return per_lane([](T x, T y, T z) { return std::fma(x, y, z); }, a, b, c);
  }
#endif
  return a * b + c;
}

// sum += a * b, in the sum's own register. Left to choose, GCC overwrites a factor instead, and
// then adds moves and spills to an unrolled loop that has every register taken.
template <class T>
RT_INLINE void accumulate(Vec<T>& sum, Vec<T> a, Vec<T> b) {
#if defined(RT_X86) && defined(__FMA__)
  RawVector<T> total = sum.raw;
  if constexpr (std::is_same_v<T, float>) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a.raw), "v"(b.raw));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(total) : "v"(a.raw), "v"(b.raw));
  }
  sum = total;
#else
  sum = fma(a, b, sum);
#endif
}

// The larger and the smaller lane; `b` where either is NaN.
template <class T>
RT_INLINE Vec<T> max(Vec<T> a, std::type_identity_t<Vec<T>> b) {
#if defined(RT_X86)
  if constexpr (std::is_same_v<T, float>) return RT_X86(max, ps)(a.raw, b.raw);
  if constexpr (std::is_same_v<T, double>) return RT_X86(max, pd)(a.raw, b.raw);
#endif
  return a.raw > b.raw ? a.raw : b.raw;
}

template <class T>
RT_INLINE Vec<T> min(Vec<T> a, std::type_identity_t<Vec<T>> b) {
#if defined(RT_X86)
  if constexpr (std::is_same_v<T, float>) return RT_X86(min, ps)(a.raw, b.raw);
  if constexpr (std::is_same_v<T, double>) return RT_X86(min, pd)(a.raw, b.raw);
#endif
  return a.raw < b.raw ? a.raw : b.raw;
}

template <class T>
RT_INLINE Vec<T> sqrt(Vec<T> x) {
#if defined(RT_X86)
  if constexpr (std::is_same_v<T, float>) return RT_X86(sqrt, ps)(x.raw);
  if constexpr (std::is_same_v<T, double>) return RT_X86(sqrt, pd)(x.raw);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<T, float>) return vsqrtq_f32(x.raw);
  if constexpr (std::is_same_v<T, double>) return vsqrtq_f64(x.raw);
#endif
  return per_lane([](T lane) { return std::sqrt(lane); }, x);
}

// The values are x86's rounding-control codes.
enum class Rounding { NearestEven = 0, Down = 1, Up = 2, TowardZero = 3 };

template <Rounding Mode, class T>
RT_INLINE Vec<T> round_to_integer(Vec<T> x) {
#if defined(__AVX512F__)
  constexpr int kControl = static_cast<int>(Mode) | _MM_FROUND_NO_EXC;
  if constexpr (std::is_same_v<T, float>) return _mm512_roundscale_ps(x.raw, kControl);
  if constexpr (std::is_same_v<T, double>) return _mm512_roundscale_pd(x.raw, kControl);
#elif defined(RT_X86) && defined(__AVX2__)
  constexpr int kControl = static_cast<int>(Mode) | _MM_FROUND_NO_EXC;
  if constexpr (std::is_same_v<T, float>) return _mm256_round_ps(x.raw, kControl);
  if constexpr (std::is_same_v<T, double>) return _mm256_round_pd(x.raw, kControl);
#endif
  // From 1 / epsilon upwards every number is an integer, so adding it rounds the fraction away.
  const Vec<T> shift = 1 / std::numeric_limits<T>::epsilon();
  const Vec<T> size = abs(x);
  Vec<T> nearest = copysign(select(size < shift, (size + shift) - shift, size), x);
  if (Mode == Rounding::Down) nearest = select(nearest > x, nearest - 1, nearest);
  if (Mode == Rounding::Up) nearest = select(nearest < x, nearest + 1, nearest);
  if (Mode == Rounding::TowardZero)
    nearest = select(abs(nearest) > size, abs(nearest) - 1, nearest);
  return copysign(nearest, x);
}

template <class T>
RT_INLINE Vec<T> rint(Vec<T> x) {
  return round_to_integer<Rounding::NearestEven>(x);
}
template <class T>
RT_INLINE Vec<T> floor(Vec<T> x) {
  return round_to_integer<Rounding::Down>(x);
}
template <class T>
RT_INLINE Vec<T> ceil(Vec<T> x) {
  return round_to_integer<Rounding::Up>(x);
}
template <class T>
RT_INLINE Vec<T> trunc(Vec<T> x) {
  return round_to_integer<Rounding::TowardZero>(x);
}

// Asks for a cache line that will be needed later. The address need not be valid.
RT_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // Otherwise GCC finds a lambda that only prefetches idle, and deletes it.
}

// Whether any lane is set.
template <class Integer>
RT_INLINE bool any(LaneMask<Integer> mask) {
#if defined(__AVX512F__)
  return _mm512_movepi8_mask(reinterpret_cast<__m512i>(mask.raw)) != 0;
#elif defined(RT_X86)
  return RT_X86(movemask, epi8)(reinterpret_cast<RawVector<long long>>(mask.raw)) != 0;
#else
  return fold_lanes(bit_cast<int64_t>(Vec<Integer>(mask.raw)),
                    [](Vec<int64_t> a, Vec<int64_t> b) { return a | b; }) != 0;
#endif
}

}  // namespace rt::cpu::RT_ISA
