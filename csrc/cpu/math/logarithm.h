// log and log1p.
#pragma once

#include <limits>
#include <numbers>

#include "cpu/math/coefficients.h"
#include "cpu/math/polynomial.h"
#include "cpu/math/representation.h"
#include "cpu/math/wide.h"

namespace rt::cpu::RT_ISA::math {

// x = 2^exponent (1 + fraction), with 1 + fraction between sqrt(1/2) and sqrt(2).
template <class T>
struct LogReduction {
  Vec<T> exponent;
  Vec<T> fraction;
};

// The reduction's exponent + kExponentBias, for positive normal x.
template <class T>
RT_INLINE Bits<T> nearest_biased_exponent(Vec<T> x) {
  const Bits<T> carry_at_sqrt2 = to_bits(Vec<T>(2)) - to_bits(Vec<T>(std::numbers::sqrt2_v<T>));
  return (to_bits(x) + carry_at_sqrt2) >> kFractionBits<T>;
}

// x / 2^n, given n + kExponentBias. Unless n is 0, x and the result must be normal.
template <class T>
RT_INLINE Vec<T> remove_exponent(Vec<T> x, Bits<T> biased_exponent) {
  return bit_cast<T>(to_bits(x) + to_bits(Vec<T>(1)) - (biased_exponent << kFractionBits<T>));
}

template <class T>
RT_INLINE Vec<T> unbiased(Bits<T> biased_exponent) {
  return bit_cast<T>(biased_exponent | to_bits(Vec<T>(kRoundingShift<T>))) -
         (kRoundingShift<T> + kExponentBias<T>);
}

// For positive finite x.
template <class T>
RT_INLINE LogReduction<T> reduce_for_log(Vec<T> x) {
  const auto is_normal = x >= std::numeric_limits<T>::min();
  const Vec<T> normal = select(is_normal, x, x * (1 / kEpsilon<T>));
  const Bits<T> exponent = nearest_biased_exponent(normal);
  return {unbiased<T>(exponent) - zero_where(is_normal, Vec<T>(kFractionBits<T>)),
          remove_exponent(normal, exponent) - 1};
}

// The reduction of 1 + x, without the rounding error of that sum. For finite x > -1.
template <class T>
RT_INLINE LogReduction<T> reduce_for_log1p(Vec<T> x) {
  const Bits<T> exponent = nearest_biased_exponent(1 + x);
  // For the largest exponent the scaled 1 wraps around to -infinity.
  const Vec<T> scaled_one = max(remove_exponent(Vec<T>(1), exponent), 0);
  return {unbiased<T>(exponent), remove_exponent(x, exponent) + (scaled_one - 1)};
}

// With s = f / (2 + f), log(1 + f) = 2 s + s^3 P(s^2). Writing 2 s as f - s f leaves the division's
// rounding error in the small terms only.
template <class T>
RT_INLINE Vec<T> log_of_reduced(LogReduction<T> reduced) {
  const auto [exponent, f] = reduced;
  const Vec<T> s = f / (2 + f);
  const Vec<T> square = s * s;
  const Vec<T> small_terms =
      fma(s, fma(square, polynomial(square, kLog<T>), -f), exponent * kLn2Parts<T>[1]);
  return fma(exponent, kLn2Parts<T>[0], f + small_terms);
}

// `result` for finite x above the pole; -infinity at it, NaN below it, and x for infinity and NaN.
template <class T>
RT_INLINE Vec<T> with_log_limits(Vec<T> result, Vec<T> x, std::type_identity_t<T> pole) {
  const Vec<T> limit = select(x == pole, Vec<T>(-kInfinity<T>), nan_where(x < pole, x));
  return select((x > pole) & (x < kInfinity<T>), result, limit);
}

template <class T>
RT_INLINE Vec<T> log(Vec<T> x) {
  return with_log_limits(log_of_reduced(reduce_for_log(x)), x, 0);
}

template <class T>
RT_INLINE Vec<T> log1p(Vec<T> x) {
  return with_log_limits(copysign(log_of_reduced(reduce_for_log1p(x)), x), x, -1);
}

// log(x) for positive finite x, with the 7 (float) or 10 (double) extra bits that pow needs.
template <class T>
RT_INLINE Wide<T> wide_log(Vec<T> x) {
  const auto [exponent, f] = reduce_for_log(x);
  const Wide<T> divisor = exact_sum(Vec<T>(2), f);
  const Vec<T> s = f / divisor.high;
  const Vec<T> s_error = fma(-s, divisor.low, residual(f, s, divisor.high));

  // The series 2 s + 2/3 s^3 + s^5 P(s^2), with its first two terms in wide arithmetic.
  const Wide<T> square = exact_product(s, s);
  const Wide<T> scaled = exact_product(s, kTwoThirdsParts<T>[0]);
  const Wide<T> cubic = exact_product(square.high, scaled.high);
  const Vec<T> cubic_error = fma(square.high, fma(s, kTwoThirdsParts<T>[1], scaled.low),
                                 fma(square.low, scaled.high, cubic.low));
  const Vec<T> higher = square.high * square.high * s * polynomial(square.high, kWideLog<T>);
  // The series' derivative over the divisor is 1 / (1 + s), here to third order.
  const Vec<T> s_correction = s_error * fma(square.high, 1 - s, 1 - s);

  const Wide<T> linear_sum = exact_sum(exponent * kLn2Parts<T>[0], s + s);
  const Wide<T> cubic_sum = exact_sum(linear_sum.high, cubic.high);
  const Vec<T> errors = (linear_sum.low + cubic_sum.low) + (cubic_error + s_correction);
  return exact_sum(cubic_sum.high, fma(exponent, kLn2Parts<T>[1], errors) + higher);
}

}  // namespace rt::cpu::RT_ISA::math
