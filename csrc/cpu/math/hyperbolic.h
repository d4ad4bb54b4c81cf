// Hyperbolic functions and their inverses.
#pragma once

#include "cpu/math/exponential.h"
#include "cpu/math/logarithm.h"

namespace rt::cpu::RT_ISA::math {

template <class T>
RT_INLINE Vec<T> sinh(Vec<T> x) {
  const Vec<T> size = abs(x);
  const Vec<T> half = half_exp(size);
  return copysign(select(size < 1, odd_series(size, kSinh<T>), half - 0.25 / half), x);
}

template <class T>
RT_INLINE Vec<T> cosh(Vec<T> x) {
  const Vec<T> half = half_exp(abs(x));
  return half + 0.25 / half;
}

template <class T>
RT_INLINE Vec<T> tanh(Vec<T> x) {
  constexpr T kRoundsToOne = 20;
  const Vec<T> size = min(Vec<T>(kRoundsToOne), abs(x));
  const Vec<T> far_from_zero = 1 - 2 / (exp_of_moderate(size + size) + 1);
  return copysign(select(size < 0.625, odd_series(size, kTanh<T>), far_from_zero), x);
}

// The logarithm in asinh(x) and acosh(x), whose argument is 1 + excess. For huge x that argument is
// 2 x, and the square in `excess` may have overflowed.
template <class T>
RT_INLINE Vec<T> inverse_hyperbolic_log(Vec<T> x, Vec<T> excess) {
  const auto is_moderate = x < 1 / kEpsilon<T>;
  LogReduction<T> reduced = reduce_for_log1p(select(is_moderate, excess, x));
  reduced.exponent = reduced.exponent + zero_where(is_moderate, Vec<T>(1));
  return select(x < kInfinity<T>, log_of_reduced(reduced), x);
}

template <class T>
RT_INLINE Vec<T> asinh(Vec<T> x) {
  const Vec<T> size = abs(x);
  const Vec<T> excess = size + x * x / (1 + sqrt(fma(x, x, 1)));
  return copysign(inverse_hyperbolic_log(size, excess), x);
}

template <class T>
RT_INLINE Vec<T> acosh(Vec<T> x) {
  const Vec<T> t = x - 1;
  return nan_where(x < 1, inverse_hyperbolic_log(x, t + sqrt(fma(t, t, t + t))));
}

template <class T>
RT_INLINE Vec<T> atanh(Vec<T> x) {
  const Vec<T> size = abs(x);
  const Vec<T> inside = 0.5 * log_of_reduced(reduce_for_log1p((size + size) / (1 - size)));
  return copysign(select(size < 1, inside, nan_where(size != 1, Vec<T>(kInfinity<T>))), x);
}

}  // namespace rt::cpu::RT_ISA::math
