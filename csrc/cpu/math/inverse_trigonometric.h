// asin, acos, atan and atan2.
#pragma once

#include <type_traits>

#include "cpu/math/coefficients.h"
#include "cpu/math/polynomial.h"
#include "cpu/math/representation.h"

namespace rt::cpu::RT_ISA::math {

// count * pi / 2 - angle, for a count of 0, 1 or 2.
template <class T>
RT_INLINE Vec<T> right_angles_minus(std::type_identity_t<Vec<T>> count, Vec<T> angle) {
  return count * kHalfPiParts<T>[0] - (angle - count * kHalfPiParts<T>[1]);
}

// asin(size) up to 1/2. Above, where asin gets too steep for a polynomial, acos(size) / 2, which is
// asin(sqrt((1 - size) / 2)).
template <class T>
RT_INLINE Vec<T> folded_asin(Vec<T> size) {
  const auto is_steep = size > 0.5;
  const Vec<T> folded_square = fma(size, -0.5, 0.5);
  const Vec<T> square = select(is_steep, folded_square, size * size);
  const Vec<T> sine = select(is_steep, sqrt(folded_square), size);
  return fma(sine * square, polynomial(square, kAsin<T>), sine);
}

template <class T>
RT_INLINE Vec<T> asin(Vec<T> x) {
  const Vec<T> angle = folded_asin(abs(x));
  return copysign(select(abs(x) > 0.5, right_angles_minus(1, angle + angle), angle), x);
}

template <class T>
RT_INLINE Vec<T> acos(Vec<T> x) {
  const Vec<T> angle = folded_asin(abs(x));
  const Vec<T> steep = select(x < 0, right_angles_minus(2, angle + angle), angle + angle);
  return select(abs(x) > 0.5, steep, right_angles_minus(1, flip_sign(angle, x)));
}

template <class T>
RT_INLINE Vec<T> atan(Vec<T> x) {
  const Vec<T> size = abs(x);
  const Vec<T> angle = odd_series(min(1 / size, size), kAtan<T>);
  return copysign(select(size > 1, right_angles_minus(1, angle), angle), x);
}

template <class T>
RT_INLINE Vec<T> atan2(Vec<T> y, std::type_identity_t<Vec<T>> x) {
  const Vec<T> rise = abs(y);
  const Vec<T> run = abs(x);
  // The operands' order lets a NaN in either reach the quotient.
  const Vec<T> quotient = min(run, rise) / max(rise, run);
  // Two zeros count as a slope of 0, two infinities as one of 1.
  const Vec<T> slope = select(rise == run, zero_where(run == 0, Vec<T>(1)), quotient);
  const Vec<T> from_nearest_axis = flip_sign(odd_series(slope, kAtan<T>), x);
  const auto is_steep = rise > run;
  const Vec<T> axis = select(is_steep, Vec<T>(1), zero_where(!has_sign_bit(x), Vec<T>(2)));
  return copysign(right_angles_minus(axis, select(is_steep, from_nearest_axis, -from_nearest_axis)),
                  y);
}

}  // namespace rt::cpu::RT_ISA::math
