// sin, cos and tan.
#pragma once

#include <cmath>
#include <numbers>

#include "cpu/math/coefficients.h"
#include "cpu/math/polynomial.h"
#include "cpu/math/rare_lanes.h"
#include "cpu/math/representation.h"
#include "cpu/math/wide.h"

namespace rt::cpu::RT_LEVEL::math {

// Up to here the parts of pi / 2 are enough for the reduction. Without a fused multiply-add, the
// quadrant's number must also fit into half a significand.
template <class T>
inline constexpr T kLargestReducibleAngle =
    by_precision<T>(kHasFusedMultiplyAdd ? 1e6f : 6400.0f, 1e6);

// angle = n pi / 2 + r, with |r| <= pi / 4.
template <class T>
struct ReducedAngle {
  Vec<T> quadrant;  // n in the low bits.
  Vec<T> sine;      // Of r.
  Vec<T> cosine;    // Of r.
};

// The first part's worth of pi / 2 cancels exactly, so that only the last steps round.
template <class T>
RT_INLINE Vec<T> subtract_quadrants(Vec<T> angle, Vec<T> n) {
  if constexpr (kHasFusedMultiplyAdd) {
    constexpr auto kParts = kHalfPiParts<T>;
    return fma(n, -kParts[2], fma(n, -kParts[1], fma(n, -kParts[0], angle)));
  } else {
    constexpr auto kParts = kHalfPiShortParts<T>;
    const Wide<T> rest = exact_sum(angle - n * kParts[0] - n * kParts[1], n * -kParts[2]);
    return rest.high + (rest.low - n * kParts[3]);
  }
}

template <class T>
RT_INLINE ReducedAngle<T> reduce_angle(Vec<T> angle) {
  const Vec<T> quadrant = fma(angle, 2 * std::numbers::inv_pi_v<T>, kRoundingShift<T>);
  const Vec<T> r = subtract_quadrants(angle, quadrant - kRoundingShift<T>);
  return {quadrant, odd_series(r, kSin<T>), fma(r * r, polynomial(r * r, kCos<T>), 1)};
}

// sin(n pi / 2 + r)
template <class T>
RT_INLINE Vec<T> sine_in_quadrant(Vec<T> quadrant, Vec<T> sine, Vec<T> cosine) {
  const auto is_odd = has_sign_bit(bit_as_sign<0>(quadrant));
  return flip_sign(select(is_odd, cosine, sine), bit_as_sign<1>(quadrant));
}

template <class T>
RT_INLINE Vec<T> sin(Vec<T> x) {
  const auto [quadrant, sine, cosine] = reduce_angle(abs(x));
  const Vec<T> result = flip_sign(sine_in_quadrant(quadrant, sine, cosine), x);
  const auto scalar = [](T lane) { return std::sin(lane); };
  return with_rare_lanes(abs(x) > kLargestReducibleAngle<T>, result, scalar, x);
}

template <class T>
RT_INLINE Vec<T> cos(Vec<T> x) {
  const auto [quadrant, sine, cosine] = reduce_angle(x);
  const Vec<T> result = sine_in_quadrant(quadrant + 1, sine, cosine);
  const auto scalar = [](T lane) { return std::cos(lane); };
  return with_rare_lanes(abs(x) > kLargestReducibleAngle<T>, result, scalar, x);
}

template <class T>
RT_INLINE Vec<T> tan(Vec<T> x) {
  const auto [quadrant, sine, cosine] = reduce_angle(abs(x));
  const auto is_odd = has_sign_bit(bit_as_sign<0>(quadrant));
  const Vec<T> result = flip_sign(select(is_odd, -cosine, sine) / select(is_odd, sine, cosine), x);
  const auto scalar = [](T lane) { return std::tan(lane); };
  return with_rare_lanes(abs(x) > kLargestReducibleAngle<T>, result, scalar, x);
}

}  // namespace rt::cpu::RT_LEVEL::math
