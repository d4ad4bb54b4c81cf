// Takes the multiples of pi / 2 out of an angle.
#pragma once

#include <bit>
#include <numbers>

#include "cpu/math/coefficients.h"
#include "cpu/math/representation.h"
#include "cpu/math/wide.h"

namespace rt::cpu::RT_ISA::math {

// Up to here the parts of pi / 2 are enough for the reduction. Without a fused multiply-add, the
// quadrant's number must also fit into half a significand.
template <class T>
inline constexpr T kLargestModerateAngle =
    kHasFusedMultiplyAdd ? by_precision<T>(1e6f, 1e12) : by_precision<T>(6400.0f, 1e6);

// angle = n pi / 2 + rest, with |rest| <= pi / 4.
template <class T>
struct ReducedAngle {
  Vec<T> quadrant;  // n in the low bits.
  Vec<T> rest;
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

// The fraction of angle / (2 pi), in 128 bits, by Payne and Hanek's method: the bits of 2 / pi that
// only make whole turns are skipped. For a positive, normal angle.
template <class T>
RT_INLINE __uint128_t turns_of(T angle) {
  constexpr uint64_t kOne = uint64_t{1} << kFractionBits<T>;
  const uint64_t bits = std::bit_cast<IntegerOf<T>>(angle), significand = bits % kOne + kOne;
  const unsigned first = 62 + (bits >> kFractionBits<T>)-kExponentBias<T> - kFractionBits<T>;
  const auto word = [&](int i) __attribute__((always_inline)) -> __uint128_t {
    const uint64_t* const at = &kTwoOverPiBits[first / 64 + i];
    return at[0] << first % 64 | at[1] >> 1 >> (63 - first % 64);
  };
  const __uint128_t turns = (word(0) * significand << 64) + word(1) * significand;
  return sizeof(T) == 4 ? turns : turns + (word(2) * significand >> 64);
}

// Redoes the lanes of `large`.
template <class T>
__attribute__((noinline)) ReducedAngle<T> reduce_large_angles(Vec<T> angle,
                                                              typename Vec<T>::Mask large,
                                                              ReducedAngle<T> reduced) {
  const Vec<T> size = select(large, angle, Vec<T>(kLargestModerateAngle<T>));
  Vec<T> high{}, low{};
  typename Vec<T>::Integers quadrant{};
#pragma GCC unroll 16
  for (int lane = 0; lane < Vec<T>::kLanes; ++lane) {
    const __uint128_t turns = turns_of(size[lane]);
    const __int128_t fraction = turns << 2;  // Of a quadrant, from -1/2 to 1/2.
    quadrant.raw[lane] = (turns >> 126) + (fraction < 0);
    if constexpr (sizeof(T) == 4) {
      high.raw[lane] = static_cast<int64_t>(fraction >> 64) * (0x1p-65 * std::numbers::pi);
    } else {
      const int64_t rest = fraction >> 11;
      high.raw[lane] = static_cast<int64_t>(fraction >> 75) + (rest < 0);
      low.raw[lane] = rest;
    }
  }
  if constexpr (sizeof(T) == 8) {
    constexpr auto kParts = kHalfPiParts<T>;
    const Wide<T> fraction = exact_sum(high * 0x1p-53, low * 0x1p-117);
    const Wide<T> rest = exact_product(fraction.high, kParts[0]);
    high = rest.high + fma(fraction.low, kParts[0], fma(fraction.high, kParts[1], rest.low));
  }
  return {select(large, convert<T>(quadrant) + kRoundingShift<T>, reduced.quadrant),
          select(large, high, reduced.rest)};
}

// For an angle that is not negative.
template <class T>
RT_INLINE ReducedAngle<T> reduce_angle(Vec<T> angle) {
  const Vec<T> quadrant = fma(angle, 2 * std::numbers::inv_pi_v<T>, kRoundingShift<T>);
  const ReducedAngle<T> reduced{quadrant, subtract_quadrants(angle, quadrant - kRoundingShift<T>)};
  const auto large = angle > kLargestModerateAngle<T>;
  if (any(large)) [[unlikely]] {
    return reduce_large_angles(angle, large & (angle < kInfinity<T>), reduced);
  }
  return reduced;
}

}  // namespace rt::cpu::RT_ISA::math
