// Constants and bit tricks of the IEEE 754 formats.
#pragma once

#include <limits>
#include <type_traits>

#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA::math {

template <class T, class ForFloat, class ForDouble>
constexpr auto by_precision(ForFloat for_float, ForDouble for_double) {
  if constexpr (std::is_same_v<T, float>) {
    return for_float;
  } else {
    static_assert(std::is_same_v<T, double>);
    return for_double;
  }
}

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kEpsilon = std::numeric_limits<T>::epsilon();
template <class T>
inline constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
template <class T>
inline constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;

// Adding this to a small number rounds it to an integer, which then sits in the sum's low bits.
// It stands in for conversions, which AVX2 lacks for 64-bit lanes.
template <class T>
inline constexpr T kRoundingShift = T{1.5} / kEpsilon<T>;

// A cheaper rint(), for |x| < 0.5 / epsilon.
template <class T>
RT_INLINE Vec<T> nearest_integer(Vec<T> x) {
  const Vec<T> shifted = x + kRoundingShift<T>;
  return shifted - kRoundingShift<T>;
}

// Unsigned, because AVX2 has no arithmetic right shift of 64-bit lanes.
template <class T>
using Bits = Vec<std::make_unsigned_t<IntegerOf<T>>>;

template <class T>
RT_INLINE Bits<T> to_bits(Vec<T> x) {
  return bit_cast<typename Bits<T>::Element>(x);
}

// 2^n, given n + kExponentBias in the low bits. The high bits are ignored.
template <class T>
RT_INLINE Vec<T> power_of_two(Bits<T> biased_exponent) {
  return bit_cast<T>(biased_exponent << kFractionBits<T>);
}

// Moves one bit to the sign's place, where has_sign_bit() and flip_sign() read it.
template <int Bit, class T>
RT_INLINE Vec<T> bit_as_sign(Vec<T> x) {
  return bit_cast<T>(to_bits(x) << (int{8 * sizeof(T)} - 1 - Bit));
}

// Unlike x < 0, also true of -0.
template <class T>
RT_INLINE typename Vec<T>::Mask has_sign_bit(Vec<T> x) {
  return bit_cast<IntegerOf<T>>(x) < 0;
}

// -x where `sign` has its sign bit set, else x.
template <class T>
RT_INLINE Vec<T> flip_sign(Vec<T> x, Vec<T> sign) {
  return bit_cast<T>(to_bits(x) ^ (to_bits(sign) & to_bits(Vec<T>(-0.0))));
}

template <class T>
RT_INLINE Vec<T> zero_where(typename Vec<T>::Mask condition, Vec<T> x) {
  return bit_cast<T>(bit_cast<IntegerOf<T>>(x) & ~condition.raw);
}

// All bits set is a quiet NaN.
template <class T>
RT_INLINE Vec<T> nan_where(typename Vec<T>::Mask condition, Vec<T> x) {
  return bit_cast<T>(bit_cast<IntegerOf<T>>(x) | condition.raw);
}

}  // namespace rt::cpu::RT_ISA::math
