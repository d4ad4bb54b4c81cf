// pow.
#pragma once

#include <cmath>
#include <type_traits>

#include "cpu/math/exponential.h"
#include "cpu/math/logarithm.h"
#include "cpu/math/rare_lanes.h"
#include "cpu/math/wide.h"

namespace rt::cpu::RT_LEVEL::math {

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

template <class T>
Vec<T> pow(Vec<T> x, std::type_identity_t<Vec<T>> y) {
  // Adding this to a smaller |y| rounds it to an integer, whose parity is the sum's last bit.
  constexpr T kShift = 1 / kEpsilon<T>;
  const Vec<T> shifted = abs(y) + kShift;
  const auto is_fractional = shifted - kShift != abs(y);
  const Vec<T> sign = zero_where(is_fractional | !has_sign_bit(x), bit_as_sign<0>(shifted));
  const Vec<T> result =
      nan_where((x < 0) & is_fractional, flip_sign(pow_of_nonnegative(abs(x), y), sign));

  const auto is_ordinary = (abs(x) < kInfinity<T>)&(abs(y) < kShift);
  const auto scalar = [](T base, T exponent) { return std::pow(base, exponent); };
  return with_rare_lanes(!is_ordinary, result, scalar, x, y);
}

}  // namespace rt::cpu::RT_LEVEL::math
