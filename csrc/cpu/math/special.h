// erf, the normal distribution function and lgamma.
#pragma once

#include <cmath>
#include <cstring>

#include "cpu/math/exponential.h"
#include "cpu/math/logarithm.h"
#include "cpu/math/rare_lanes.h"
#include "cpu/math/trigonometric.h"

namespace rt::cpu::RT_ISA::math {

template <class T>
RT_INLINE Vec<T> erf(Vec<T> x) {
  constexpr T kRoundsToOne = by_precision<T>(4.0f, 6.0);
  const Vec<T> size = min(Vec<T>(kRoundsToOne), abs(x));
  const Vec<T> tail = rough_exp2(polynomial(size - 1, kErfTail<T>));
  const Vec<T> near_zero = fma(size, polynomial(size * size, kErf<T>), size);
  return copysign(select(size < 1, near_zero, 1 - tail), x);
}

// (1 + erf(x / sqrt(2))) / 2, to an absolute error of about epsilon; exactly 0 or 1 in the far
// tails. The tail's fourth root falls gently enough for a polynomial, which saves an exponential.
template <class T>
RT_INLINE Vec<T> normal_cdf(Vec<T> x) {
  constexpr T kFarTail = by_precision<T>(5.5f, 8.5);
  const Vec<T> size = abs(x);
  const Vec<T> fourth_root = fma(size, polynomial(size, kNormalTail<T>), 1);
  const Vec<T> square_root = fourth_root * fourth_root;
  const Vec<T> both_tails = zero_where(size > kFarTail, square_root * square_root);
  const Vec<T> half = copysign(Vec<T>(0.5), x);
  return fma(-half, both_tails, 0.5 + half);
}

// Stirling's series, arranged so that it overflows no earlier than its result.
template <class T>
RT_INLINE Vec<T> lgamma_of_large(Vec<T> x, Vec<T> log_x) {
  constexpr T kConstantTerm = 0.41893853320467274178;  // (log(2 pi) - 1) / 2
  const Vec<T> inverse = 1 / x;
  const Vec<T> series = fma(inverse, polynomial(inverse * inverse, kStirling<T>), kConstantTerm);
  return fma(x - 0.5, log_x - 1, series);
}

// Below Stirling's range, x = n + t with |t| <= 1/2, and gamma(x + 1) = x gamma(x) leads to
// gamma(1 + t) for n <= 1 and to gamma(2 + t) for the other n.
template <class T>
Vec<T> lgamma_from_minus_two(Vec<T> x) {
  constexpr int kFirstStirlingInteger = 8;
  const Vec<T> n = nearest_integer(x);
  const Vec<T> t = x - n;
  Vec<T> factors = 1;
#pragma GCC unroll 3
  for (int k = -2; k <= 0; ++k) factors = factors * select(n <= k, t + k, Vec<T>(1));
#pragma GCC unroll 5
  for (int k = 3; k < kFirstStirlingInteger; ++k) {
    factors = factors * select(n >= k, t + (k - 1), Vec<T>(1));
  }

  const auto is_large = n >= kFirstStirlingInteger;
  const Vec<T> logarithm = log(select(is_large, x, abs(factors)));
  // Unlike negation, subtraction from 0 makes lgamma(1) a positive zero.
  const Vec<T> from_one = fma(fma(t, t, -t), polynomial(t, kLgammaNearOne<T>), 0 - logarithm);
  const Vec<T> from_two = fma(fma(t, t, t), polynomial(t, kLgammaNearTwo<T>), logarithm);
  return select(is_large, lgamma_of_large(x, logarithm), select(n <= 1, from_one, from_two));
}

// For x < -2, by gamma(x) gamma(-x) = -pi / (x sin(pi x)). The two logarithms cancel near the zeros
// of lgamma.
__attribute__((noinline)) inline Vec<double> lgamma_below_minus_two(Vec<double> x) {
  using V = Vec<double>;
  const V whole = rint(x), mirrored = lgamma_from_minus_two(-x);
  const V sum = mirrored + log(abs(x * std::numbers::inv_pi * sin((x - whole) * std::numbers::pi)));
  const V result = select(x == whole, V(kInfinity<double>), -sum);
  // std::lgamma would race on the global signgam.
  const auto scalar = [](double lane) {
    int sign;
    return ::lgamma_r(lane, &sign);
  };
  return with_rare_lanes((x < -2) & (abs(result) < max(0.75 * mirrored, 1)), result, scalar, x);
}

// In doubles, a float's worth of digits survives that, even if every gamma(-x) is taken from
// gamma(6 - x), which is in Stirling's range.
__attribute__((noinline)) inline Vec<float> lgamma_below_minus_two(Vec<float> x) {
  using V = Vec<double>;
  using Doubles = RawVector<double, Vec<float>::kLanes>;
  Doubles wide = __builtin_convertvector(max(-x, 2).raw, Doubles);
  V::Raw halves[2];
  std::memcpy(halves, &wide, sizeof(wide));
#pragma GCC unroll 2
  for (V::Raw& half : halves) {
    const V y = half, angle = abs(y - rint(y)) * (std::numbers::pi / 2), square = angle * angle;
    const V half_sine =
        odd_series(angle, kSin<double>) * fma(square, polynomial(square, kCos<double>), 1);
    const V factors = ((y + 1) * (y + 2)) * ((y + 3) * (y + 4)) * (y + 5) * (std::numbers::pi / 2);
    const V mirrored = lgamma_of_large(y + 6, log_of_reduced(reduce_for_log(y + 6)));
    half = (log_of_reduced(reduce_for_log(factors / half_sine)) - mirrored).raw;
  }
  std::memcpy(&wide, halves, sizeof(wide));
  const Vec<float> result = __builtin_convertvector(wide, Vec<float>::Raw);
  return select(x == rint(x), Vec<float>(kInfinity<float>), result);
}

template <class T>
Vec<T> lgamma(Vec<T> x) {
  const auto is_far = x < -2;
  if (!any(is_far)) return lgamma_from_minus_two(x);
  const Vec<T> reflected = lgamma_below_minus_two(x);
  return any(!is_far) ? select(is_far, reflected, lgamma_from_minus_two(x)) : reflected;
}

}  // namespace rt::cpu::RT_ISA::math
