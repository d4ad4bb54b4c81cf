// Elementary functions of Vec<float> and Vec<double>.
#pragma once

#include <cmath>

#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_LEVEL {

template <class T>
RT_INLINE Vec<T> exp(Vec<T> x) {
  return per_lane([](T a) { return std::exp(a); }, x);
}
template <class T>
RT_INLINE Vec<T> expm1(Vec<T> x) {
  return per_lane([](T a) { return std::expm1(a); }, x);
}
template <class T>
RT_INLINE Vec<T> log(Vec<T> x) {
  return per_lane([](T a) { return std::log(a); }, x);
}
template <class T>
RT_INLINE Vec<T> log1p(Vec<T> x) {
  return per_lane([](T a) { return std::log1p(a); }, x);
}
template <class T>
RT_INLINE Vec<T> tanh(Vec<T> x) {
  return per_lane([](T a) { return std::tanh(a); }, x);
}
template <class T>
RT_INLINE Vec<T> erf(Vec<T> x) {
  return per_lane([](T a) { return std::erf(a); }, x);
}
template <class T>
RT_INLINE Vec<T> sin(Vec<T> x) {
  return per_lane([](T a) { return std::sin(a); }, x);
}
template <class T>
RT_INLINE Vec<T> cos(Vec<T> x) {
  return per_lane([](T a) { return std::cos(a); }, x);
}
template <class T>
RT_INLINE Vec<T> tan(Vec<T> x) {
  return per_lane([](T a) { return std::tan(a); }, x);
}
template <class T>
RT_INLINE Vec<T> asin(Vec<T> x) {
  return per_lane([](T a) { return std::asin(a); }, x);
}
template <class T>
RT_INLINE Vec<T> acos(Vec<T> x) {
  return per_lane([](T a) { return std::acos(a); }, x);
}
template <class T>
RT_INLINE Vec<T> atan(Vec<T> x) {
  return per_lane([](T a) { return std::atan(a); }, x);
}
template <class T>
RT_INLINE Vec<T> sinh(Vec<T> x) {
  return per_lane([](T a) { return std::sinh(a); }, x);
}
template <class T>
RT_INLINE Vec<T> cosh(Vec<T> x) {
  return per_lane([](T a) { return std::cosh(a); }, x);
}
template <class T>
RT_INLINE Vec<T> asinh(Vec<T> x) {
  return per_lane([](T a) { return std::asinh(a); }, x);
}
template <class T>
RT_INLINE Vec<T> acosh(Vec<T> x) {
  return per_lane([](T a) { return std::acosh(a); }, x);
}
template <class T>
RT_INLINE Vec<T> atanh(Vec<T> x) {
  return per_lane([](T a) { return std::atanh(a); }, x);
}
template <class T>
RT_INLINE Vec<T> lgamma(Vec<T> x) {
  return per_lane([](T a) { return std::lgamma(a); }, x);
}
template <class T>
RT_INLINE Vec<T> atan2(Vec<T> x, std::type_identity_t<Vec<T>> y) {
  return per_lane([](T a, T b) { return std::atan2(a, b); }, x, y);
}
template <class T>
RT_INLINE Vec<T> pow(Vec<T> x, std::type_identity_t<Vec<T>> y) {
  return per_lane([](T a, T b) { return std::pow(a, b); }, x, y);
}
template <class T>
RT_INLINE Vec<T> fmod(Vec<T> x, std::type_identity_t<Vec<T>> y) {
  return per_lane([](T a, T b) { return std::fmod(a, b); }, x, y);
}
template <class T>
RT_INLINE Vec<T> normal_cdf(Vec<T> x) {
  return 0.5 * (1 + erf(x * 0.7071067811865476));
}

}  // namespace rt::cpu::RT_LEVEL
