// fmod.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "cpu/math/rare_lanes.h"
#include "cpu/math/representation.h"
#include "cpu/math/wide.h"

namespace rt::cpu::RT_LEVEL::math {

// Exact: the residual of the nearest integer quotient is representable, and so is the result.
template <class T>
RT_INLINE Vec<T> fmod(Vec<T> x, std::type_identity_t<Vec<T>> y) {
  const Vec<T> dividend = abs(x);
  const Vec<T> divisor = abs(y);
  const Vec<T> quotient = dividend / divisor;
  const Vec<T> rest = residual(dividend, nearest_integer(quotient), divisor);
  const Vec<T> result = copysign(rest + zero_where(rest >= 0, divisor), x);

  // Leaves residual() room to split the divisor.
  constexpr T kLargestDivisor = std::numeric_limits<T>::max() * kEpsilon<T>;
  const auto is_ordinary = (quotient < 0.25 / kEpsilon<T>)&(divisor < kLargestDivisor);
  const auto scalar = [](T a, T b) { return std::fmod(a, b); };
  return with_rare_lanes(!is_ordinary, result, scalar, x, y);
}

}  // namespace rt::cpu::RT_LEVEL::math
