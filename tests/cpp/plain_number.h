// A number type for common/functors.h that is one plain scalar, on the C library's functions.
// It is the reference for the kernels' vector arithmetic. torch is the reference for the formulas.
#pragma once
#include <cmath>
#include <type_traits>

namespace rt::testing {

template <class T>
struct Plain {
  using Element = T;
  T value;

  template <class From>
    requires std::is_arithmetic_v<From>
  Plain(From from) : value(static_cast<T>(from)) {}

  // Not a bare bool, which argument-dependent lookup would not follow here.
  struct Mask {
    bool set;
    operator bool() const { return set; }
    friend bool any(Mask mask) { return mask.set; }
  };

  friend Plain operator-(Plain x) { return -x.value; }
  friend Plain operator~(Plain x) { return ~x.value; }
  friend bool is_nan(Plain x) { return x != x; }
  friend Plain select(bool first, Plain a, Plain b) { return first ? a : b; }
  friend Plain max(Plain a, Plain b) { return a > b ? a : b; }
  friend Plain min(Plain a, Plain b) { return a < b ? a : b; }
  friend Plain fma(Plain a, Plain b, Plain c) { return a * b + c; }
  friend Plain normal_cdf(Plain x) { return std::erfc(-x.value / std::sqrt(2)) / 2; }

#define OPERATOR(symbol) \
  friend Plain operator symbol(Plain a, Plain b) { return a.value symbol b.value; }
#define COMPARISON(symbol) \
  friend Mask operator symbol(Plain a, Plain b) { return {a.value symbol b.value}; }
#define UNARY(name) \
  friend Plain name(Plain x) { return std::name(x.value); }
#define BINARY(name) \
  friend Plain name(Plain a, Plain b) { return std::name(a.value, b.value); }
  // clang-format off
  OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/) OPERATOR(%)
  OPERATOR(&) OPERATOR(|) OPERATOR(^) OPERATOR(<<) OPERATOR(>>)
  COMPARISON(==) COMPARISON(!=) COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=)
  UNARY(abs) UNARY(ceil) UNARY(floor) UNARY(rint) UNARY(trunc) UNARY(sqrt)
  UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(erf) UNARY(lgamma)
  UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
  UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
  BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(pow)
  // clang-format on
#undef OPERATOR
#undef COMPARISON
#undef UNARY
#undef BINARY
};

}  // namespace rt::testing
