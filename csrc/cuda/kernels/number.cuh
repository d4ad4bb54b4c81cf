// The number type that common/functors.h computes with: one scalar in each thread.
#pragma once

#include "cuda/kernels/coefficients.cuh"
#include "cuda/kernels/launch.cuh"

namespace rt::cuda {

// These take hundreds of instructions, and a kernel would hold up to 16 copies of each.
#define RT_OUT_OF_LINE(name, ...) inline RT_DEVICE_CALL float name##_once __VA_ARGS__
// clang-format off
RT_OUT_OF_LINE(sin, (float x) { return sinf(x); })
RT_OUT_OF_LINE(cos, (float x) { return cosf(x); })
RT_OUT_OF_LINE(tan, (float x) { return tanf(x); })
RT_OUT_OF_LINE(asinh, (float x) { return asinhf(x); })
RT_OUT_OF_LINE(acosh, (float x) { return acoshf(x); })
RT_OUT_OF_LINE(lgamma, (float x) { return lgammaf(x); })
RT_OUT_OF_LINE(atan2, (float y, float x) { return atan2f(y, x); })
RT_OUT_OF_LINE(fmod, (float x, float y) { return fmodf(x, y); })
RT_OUT_OF_LINE(pow, (float x, float y) { return powf(x, y); })
// clang-format on
#undef RT_OUT_OF_LINE

// One instruction each, which is right to an ulp or two, and takes subnormal numbers for zero.
#ifdef __CUDA_ARCH__
#define RT_QUICK(name, instruction, exact)                \
  RT_DEVICE float quick_##name(float x) {                 \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                             \
  }
#else
#define RT_QUICK(name, instruction, exact) \
  RT_DEVICE float quick_##name(float x) { return std::abs(exact) < FLT_MIN ? 0 : exact; }
#endif
RT_QUICK(exp2, "ex2", exp2f(x))
RT_QUICK(reciprocal, "rcp", 1 / x)
#undef RT_QUICK

struct Float {
  using Element = float;
  float value;

  template <class From>
    requires std::is_arithmetic_v<From>
  RT_DEVICE Float(From from) : value(static_cast<float>(from)) {}

#define RT_OPERATOR(Result, symbol) \
  friend RT_DEVICE Result operator symbol(Float a, Float b) { return a.value symbol b.value; }
  RT_OPERATOR(Float, +)
  RT_OPERATOR(Float, -)
  RT_OPERATOR(Float, *)
  RT_OPERATOR(Float, /)
  RT_OPERATOR(bool, ==)
  RT_OPERATOR(bool, !=)
  RT_OPERATOR(bool, <)
  RT_OPERATOR(bool, <=)
  RT_OPERATOR(bool, >)
  RT_OPERATOR(bool, >=)
#undef RT_OPERATOR

  friend RT_DEVICE Float operator-(Float x) { return -x.value; }
  friend RT_DEVICE bool is_nan(Float x) { return x.value != x.value; }
  friend RT_DEVICE Float select(bool first, Float a, Float b) { return first ? a.value : b.value; }
  friend RT_DEVICE Float max(Float a, Float b) { return select(a > b, a, b); }
  friend RT_DEVICE Float min(Float a, Float b) { return select(a < b, a, b); }
  friend RT_DEVICE Float abs(Float x) { return fabsf(x.value); }
};

#define RT_UNARY(name, function) \
  RT_DEVICE Float name(Float x) { return function(x.value); }
#define RT_BINARY(name, function) \
  RT_DEVICE Float name(Float a, Float b) { return function(a.value, b.value); }
RT_UNARY(ceil, ceilf)
RT_UNARY(floor, floorf)
RT_UNARY(rint, rintf)
RT_UNARY(trunc, truncf)
RT_UNARY(sqrt, sqrtf)
RT_UNARY(exp, expf)
RT_UNARY(expm1, expm1f)
RT_UNARY(log, logf)
RT_UNARY(log1p, log1pf)
RT_UNARY(erf, erff)
RT_UNARY(lgamma, lgamma_once)
RT_UNARY(sin, sin_once)
RT_UNARY(cos, cos_once)
RT_UNARY(tan, tan_once)
RT_UNARY(asin, asinf)
RT_UNARY(acos, acosf)
RT_UNARY(atan, atanf)
RT_UNARY(sinh, sinhf)
RT_UNARY(cosh, coshf)
RT_UNARY(tanh, tanhf)
RT_UNARY(asinh, asinh_once)
RT_UNARY(acosh, acosh_once)
RT_UNARY(atanh, atanhf)
RT_BINARY(atan2, atan2_once)
RT_BINARY(copysign, copysignf)
RT_BINARY(fmod, fmod_once)
RT_BINARY(pow, pow_once)
#undef RT_UNARY
#undef RT_BINARY

RT_DEVICE Float fma(Float a, Float b, Float c) { return fmaf(a.value, b.value, c.value); }

// For the functors that divide by 1 + exp(x). Such a divisor needs none of the branches of a
// correctly rounded division, and the quotient is still within two roundings. If x `IsRounded`
// already, one more rounding of it does little harm, and makes the exponential two instructions.
template <bool IsRounded>
struct Logistic {
  float value;

  template <class From>
    requires std::is_arithmetic_v<From>
  RT_DEVICE Logistic(From from) : value(static_cast<float>(from)) {}

  friend RT_DEVICE Logistic operator-(Logistic x) { return -x.value; }
  friend RT_DEVICE Logistic operator+(Logistic a, Logistic b) { return a.value + b.value; }
  friend RT_DEVICE Logistic operator*(Logistic a, Logistic b) { return a.value * b.value; }
  friend RT_DEVICE Logistic fma(Logistic a, Logistic b, Logistic c) {
    return fmaf(a.value, b.value, c.value);
  }
  friend RT_DEVICE Logistic exp(Logistic x) {
    return IsRounded ? quick_exp2(x.value * 1.442695041f) : expf(x.value);
  }
  // The quarters keep the reciprocal of the largest floats normal.
  friend RT_DEVICE Logistic operator/(Logistic a, Logistic b) {
    return a.value * 0.25f * quick_reciprocal(b.value * 0.25f);
  }
};

// To an absolute error of about epsilon, like torch's, in half the instructions of erff.
RT_DEVICE Float normal_cdf(Float x) {
  constexpr auto kTail = kNormalTail;
  const Float size = abs(x);
  Float sum = kTail.back();
#pragma unroll
  for (int i = kTail.size() - 2; i >= 0; --i) sum = fma(sum, size, kTail[i]);
  const Float tail = quick_exp2(fma(sum, size, -1).value);
  return select(x > 0, 1 - tail, tail);
}

}  // namespace rt::cuda
