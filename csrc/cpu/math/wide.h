// Sums and products that keep their rounding error.
#pragma once

#include "cpu/math/representation.h"

namespace rt::cpu::RT_ISA::math {

// The unevaluated sum high + low, with up to twice the precision of T.
template <class T>
struct Wide {
  Vec<T> high;
  Vec<T> low;
};

// `large` must be zero or have an exponent no smaller than that of `small`.
template <class T>
RT_INLINE Wide<T> exact_sum(Vec<T> large, std::type_identity_t<Vec<T>> small) {
  const Vec<T> sum = large + small;
  return {sum, small - (sum - large)};
}

// Veltkamp's splitting, into halves whose products are exact. Overflows for huge x.
template <class T>
RT_INLINE Wide<T> split_significand(Vec<T> x) {
  const Vec<T> scaled = x * ((1 << (kFractionBits<T> / 2 + 1)) + 1);
  const Vec<T> high = scaled - (scaled - x);
  return {high, x - high};
}

template <class T>
RT_INLINE Wide<T> exact_product(Vec<T> a, std::type_identity_t<Vec<T>> b) {
  const Vec<T> product = a * b;
  if constexpr (kHasFusedMultiplyAdd) {
    return {product, fma(a, b, -product)};
  } else {
    const Wide<T> x = split_significand(a);
    const Wide<T> y = split_significand(b);
    return {product, x.high * y.high - product + x.high * y.low + x.low * y.high + x.low * y.low};
  }
}

// c - a * b with one rounding, for a * b close to c.
template <class T>
RT_INLINE Vec<T> residual(Vec<T> c, Vec<T> a, Vec<T> b) {
  if constexpr (kHasFusedMultiplyAdd) {
    return fma(-a, b, c);
  } else {
    const Wide<T> product = exact_product(a, b);
    return (c - product.high) - product.low;
  }
}

}  // namespace rt::cpu::RT_ISA::math
