// exp and expm1.
#pragma once

#include <numbers>

#include "cpu/math/coefficients.h"
#include "cpu/math/polynomial.h"
#include "cpu/math/representation.h"

namespace rt::cpu::RT_ISA::math {

// exp rounds to zero below the first, and even exp / 2 overflows at the second.
template <class T>
inline constexpr T kExpUnderflow = by_precision<T>(-103.97208f, -745.1332191019412);
template <class T>
inline constexpr T kExpOverflow = by_precision<T>(90.0f, 711.0);

// x = n log(2) + remainder, with |remainder| <= log(2) / 2.
template <class T>
struct ExpReduction {
  Bits<T> exponent;  // n + Offset in the low bits.
  Vec<T> remainder;
};

template <int Offset, class T>
RT_INLINE ExpReduction<T> reduce_by_ln2(Vec<T> x) {
  constexpr T kShift = kRoundingShift<T> + Offset;
  const Vec<T> shifted = fma(x, std::numbers::log2e_v<T>, kShift);
  const Vec<T> n = shifted - kShift;
  return {to_bits(shifted), fma(n, -kLn2Parts<T>[1], fma(n, -kLn2Parts<T>[0], x))};
}

template <class T>
RT_INLINE Vec<T> expm1_of_remainder(Vec<T> r) {
  return fma(r * r, polynomial(r, kExp<T>), r);
}

// (1 + fraction) 2^n, given n + 2 kExponentBias in the low bits. Near overflow and underflow 2^n is
// not a normal number, so it is applied as two factors.
template <class T>
RT_INLINE Vec<T> scale_in_two_steps(Vec<T> fraction, Bits<T> exponent) {
  const Bits<T> half = exponent >> 1;
  const Vec<T> first = power_of_two<T>(half);
  return fma(fraction, first, first) * power_of_two<T>(exponent - half);
}

// exp(x) for x whose result is far from overflow and underflow.
template <class T>
RT_INLINE Vec<T> exp_of_moderate(Vec<T> x) {
  const auto [exponent, remainder] = reduce_by_ln2<kExponentBias<T>>(x);
  const Vec<T> scale = power_of_two<T>(exponent);
  return fma(expm1_of_remainder(remainder), scale, scale);
}

// exp(x) / 2 for x >= 0, finite even where exp(x) just overflows.
template <class T>
RT_INLINE Vec<T> half_exp(Vec<T> x) {
  const auto [exponent, remainder] =
      reduce_by_ln2<2 * kExponentBias<T> - 1>(min(Vec<T>(kExpOverflow<T>), x));
  return scale_in_two_steps(expm1_of_remainder(remainder), exponent);
}

// 2^x to about 3 ulp, for x whose result is a normal number.
template <class T>
RT_INLINE Vec<T> rough_exp2(Vec<T> x) {
  constexpr T kShift = kRoundingShift<T> + kExponentBias<T>;
  const Vec<T> shifted = x + kShift;
  const Vec<T> remainder = x - (shifted - kShift);
  const Vec<T> scale = power_of_two<T>(to_bits(shifted));
  return fma(polynomial(remainder, kExp2<T>), remainder * scale, scale);
}

template <class T>
RT_INLINE Vec<T> exp(Vec<T> x) {
  // Lanes that vanish compute exp(0) instead: an underflow costs some CPUs over 100 cycles.
  const auto vanishes = x < kExpUnderflow<T>;
  const auto [exponent, remainder] =
      reduce_by_ln2<2 * kExponentBias<T>>(zero_where(vanishes, min(Vec<T>(kExpOverflow<T>), x)));
  return zero_where(vanishes, scale_in_two_steps(expm1_of_remainder(remainder), exponent));
}

template <class T>
RT_INLINE Vec<T> expm1(Vec<T> x) {
  constexpr T kRoundsToMinusOne = -40;
  constexpr T kOverflows = by_precision<T>(89.0f, 710.0);
  const Vec<T> clamped = max(Vec<T>(kRoundsToMinusOne), min(Vec<T>(kOverflows), x));
  // Works on half the result, because 2^n overflows before the result does.
  const auto [exponent, remainder] = reduce_by_ln2<kExponentBias<T> - 1>(clamped);
  const Vec<T> scale = power_of_two<T>(exponent);
  const Vec<T> half = fma(expm1_of_remainder(remainder), scale, scale - 0.5);
  return select(abs(x) < kEpsilon<T> / 4, x, half + half);
}

}  // namespace rt::cpu::RT_ISA::math
