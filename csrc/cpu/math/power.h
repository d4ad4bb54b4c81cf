// pow.
#pragma once

#include <numbers>
#include <type_traits>

#include "cpu/math/exponential.h"
#include "cpu/math/logarithm.h"
#include "cpu/math/wide.h"

namespace rt::cpu::RT_ISA::math {

// exp(x + correction), for a correction of the order of x's rounding error. Before its last
// rounding it is within half an ulp, so a power that is representable comes out exactly.
template <class T>
RT_INLINE Vec<T> exp_of_sum(Vec<T> x, Vec<T> correction) {
  constexpr T kShift = kRoundingShift<T> + 2 * kExponentBias<T>;
  const auto vanishes = x < kExpUnderflow<T>;
  const Vec<T> clamped = zero_where(vanishes, min(Vec<T>(kExpOverflow<T>), x));
  const Vec<T> shifted = fma(clamped, std::numbers::log2e_v<T>, kShift), n = shifted - kShift;
  const auto [r, r_error] =
      exact_sum(fma(n, -kLn2Parts<T>[0], clamped), fma(n, -kLn2Parts<T>[1], correction));
  const Wide<T> linear = exact_sum(Vec<T>(1), r);
  const Vec<T> rest = fma(r * r, polynomial(r, kExp<T>), fma(r_error, linear.high, linear.low));
  return zero_where(vanishes, scale_in_two_steps((linear.high + rest) - 1, to_bits(shifted)));
}

// For finite base >= 0.
template <class T>
RT_INLINE Vec<T> pow_of_nonnegative(Vec<T> base, Vec<T> y) {
  const Wide<T> logarithm = wide_log(base);
  const Wide<T> product = exact_product(y, logarithm.high);
  // Past overflow the correction is no longer small.
  const Vec<T> correction =
      zero_where(abs(product.high) > -kExpUnderflow<T>, fma(y, logarithm.low, product.low));
  const Vec<T> of_zero = zero_where(y > 0, Vec<T>(kInfinity<T>));
  return select((base == 0) & (y != 0), of_zero, exp_of_sum(product.high, correction));
}

// Also for infinities, NaN and huge exponents, which cost a few more steps.
template <class T>
__attribute__((noinline)) Vec<T> pow_of_any(Vec<T> x, Vec<T> y) {
  // From here on, even the neighbours of 1 overflow or vanish.
  constexpr T kSaturating = 4096 / kEpsilon<T>;
  const Vec<T> bounded = copysign(min(abs(y), kSaturating), y);
  // Infinity is 1 / 0.
  const auto is_finite = abs(x) < kInfinity<T>;
  const Vec<T> size =
      pow_of_nonnegative(zero_where(!is_finite, abs(x)), select(is_finite, bounded, -bounded));
  const auto is_whole = rint(y) == y;
  const auto is_odd = is_whole & (rint(y * 0.5) != y * 0.5);
  const auto is_undefined =
      (is_nan(x) & (y != 0)) | (is_nan(y) & (x != 1)) | ((x < 0) & is_finite & !is_whole);
  return nan_where(is_undefined, flip_sign(size, zero_where(!is_odd, x)));
}

template <class T>
Vec<T> pow(Vec<T> x, std::type_identity_t<Vec<T>> y) {
  // Adding this to a smaller |y| rounds it to an integer, whose parity is the sum's last bit.
  constexpr T kShift = 1 / kEpsilon<T>;
  const auto is_ordinary = (abs(x) < kInfinity<T>)&(abs(y) < kShift);
  if (any(!is_ordinary)) [[unlikely]] {
    return pow_of_any(x, y);
  }
  const Vec<T> shifted = abs(y) + kShift;
  const auto is_fractional = shifted - kShift != abs(y);
  const Vec<T> sign = zero_where(is_fractional | !has_sign_bit(x), bit_as_sign<0>(shifted));
  return nan_where((x < 0) & is_fractional, flip_sign(pow_of_nonnegative(abs(x), y), sign));
}

}  // namespace rt::cpu::RT_ISA::math
