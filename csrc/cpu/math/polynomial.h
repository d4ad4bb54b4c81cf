// Polynomial evaluation.
#pragma once

#include <array>
#include <cstddef>

#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA::math {

// c[First] + x c[First + Stride] + x^2 c[First + 2 Stride] + ...
template <size_t First, size_t Stride, class T, size_t Terms>
RT_INLINE Vec<T> horner(Vec<T> x, const std::array<T, Terms>& c) {
  if constexpr (First + Stride >= Terms) {
    return c[First];
  } else {
    return fma(horner<First + Stride, Stride>(x, c), x, c[First]);
  }
}

// c[0] + x c[1] + x^2 c[2] + ...
//
// Horner's rule is one chain of dependent operations, too long for the CPU to overlap with the next
// vector's, so long polynomials run as two or four chains. The first terms decide the rounding
// error and stay in order.
template <class T, size_t Terms>
RT_INLINE Vec<T> polynomial(Vec<T> x, const std::array<T, Terms>& c) {
  if constexpr (Terms <= 5) {
    return horner<0, 1>(x, c);
  } else if constexpr (Terms <= 10) {
    const Vec<T> x2 = x * x;
    return fma(fma(horner<2, 2>(x2, c), x, horner<1, 2>(x2, c)), x, c[0]);
  } else {
    const Vec<T> x2 = x * x;
    const Vec<T> x4 = x2 * x2;
    const Vec<T> lower = fma(horner<3, 4>(x4, c), x, horner<2, 4>(x4, c));
    const Vec<T> upper = fma(horner<5, 4>(x4, c), x, horner<4, 4>(x4, c));
    return fma(fma(fma(upper, x2, lower), x, c[1]), x, c[0]);
  }
}

// x + x^3 P(x^2)
template <class T, size_t Terms>
RT_INLINE Vec<T> odd_series(Vec<T> x, const std::array<T, Terms>& c) {
  const Vec<T> square = x * x;
  return fma(x * square, polynomial(square, c), x);
}

}  // namespace rt::cpu::RT_ISA::math
