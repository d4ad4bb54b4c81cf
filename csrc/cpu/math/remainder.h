// fmod.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "cpu/math/rare_lanes.h"
#include "cpu/math/representation.h"
#include "cpu/math/wide.h"

namespace rt::cpu::RT_ISA::math {

template <class T>
inline constexpr T kLargestShortQuotient = 0.25 / kEpsilon<T>;

// For sizes of any ratio. The residual of a rounded quotient is exact too, so each step takes a
// whole significand off the dividend.
template <class T>
__attribute__((noinline)) Vec<T> long_division(Vec<T> dividend, Vec<T> divisor) {
  const auto is_divisible = (dividend < kInfinity<T>)&(divisor > 0);
  const auto is_ordinary = is_divisible & (divisor < kInfinity<T>);
  const Vec<T> unit = select(is_ordinary, divisor, Vec<T>(1));
  Vec<T> rest = zero_where(!is_ordinary, dividend), step = unit;
  for (bool more = true; more;) {
    const Vec<T> quotient = rint(rest / step);
    // Where the quotient overflows, a multiple of the divisor goes first.
    const auto overflows = abs(quotient) == kInfinity<T>;
    more = any((abs(quotient) >= kLargestShortQuotient<T>) | (step != unit));
    rest = residual(rest, zero_where(overflows, quotient), step);
    step = select(overflows, step * 0x1p100, unit);
  }
  rest = rest + zero_where(rest >= 0, unit);
  return nan_where(!is_divisible, select(is_ordinary, rest, dividend));
}

// Exact: the residual of the nearest integer quotient is representable, and so is the result.
template <class T>
RT_INLINE Vec<T> fmod(Vec<T> x, std::type_identity_t<Vec<T>> y) {
  const Vec<T> dividend = abs(x);
  const Vec<T> divisor = abs(y);
  const Vec<T> quotient = dividend / divisor;
  // Leaves residual() room to split the divisor.
  constexpr T kLargestDivisor = std::numeric_limits<T>::max() * kEpsilon<T>;
  const auto is_ordinary = (quotient < kLargestShortQuotient<T>)&(divisor < kLargestDivisor);
  if constexpr (kHasFusedMultiplyAdd) {
    if (any(!is_ordinary)) return copysign(long_division(dividend, divisor), x);
  }
  const Vec<T> rest = residual(dividend, nearest_integer(quotient), divisor);
  const Vec<T> result = copysign(rest + zero_where(rest >= 0, divisor), x);
  if constexpr (kHasFusedMultiplyAdd) return result;
  const auto scalar = [](T a, T b) { return std::fmod(a, b); };
  return with_rare_lanes(!is_ordinary, result, scalar, x, y);
}

}  // namespace rt::cpu::RT_ISA::math
