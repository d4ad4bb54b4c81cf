// sin, cos and tan.
#pragma once

#include "cpu/math/angles.h"
#include "cpu/math/polynomial.h"

namespace rt::cpu::RT_ISA::math {

// |x| = n pi / 2 + r, with |r| <= pi / 4.
template <class T>
struct QuadrantAndRatios {
  Vec<T> quadrant;  // n in the low bits.
  Vec<T> sine;      // Of r.
  Vec<T> cosine;    // Of r.
};

template <class T>
RT_INLINE QuadrantAndRatios<T> ratios_of(Vec<T> x) {
  const auto [quadrant, r] = reduce_angle(abs(x));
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
  const auto [quadrant, sine, cosine] = ratios_of(x);
  return flip_sign(sine_in_quadrant(quadrant, sine, cosine), x);
}

template <class T>
RT_INLINE Vec<T> cos(Vec<T> x) {
  const auto [quadrant, sine, cosine] = ratios_of(x);
  return sine_in_quadrant(quadrant + 1, sine, cosine);
}

template <class T>
RT_INLINE Vec<T> tan(Vec<T> x) {
  const auto [quadrant, sine, cosine] = ratios_of(x);
  const auto is_odd = has_sign_bit(bit_as_sign<0>(quadrant));
  return flip_sign(select(is_odd, -cosine, sine) / select(is_odd, sine, cosine), x);
}

}  // namespace rt::cpu::RT_ISA::math
