// The arithmetic of every elementwise operation, written once for all devices.
//
// V is a device's number type, such as a SIMD vector. It brings the operators, `select`, and the
// functions of <cmath>, found by argument-dependent lookup. Its `max` and `min` give the second
// argument when the two are unordered. A bool is a uint8_t that holds 0 or 1.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define RT_FUNCTOR_CODE __attribute__((always_inline)) __device__
#else
#define RT_FUNCTOR_CODE [[gnu::always_inline]]
#endif

namespace rt::functors {

#define RT_FUNCTOR(Name, ...)                  \
  struct Name {                                \
    template <class V>                         \
    RT_FUNCTOR_CODE static V apply __VA_ARGS__ \
  }

template <class Signature>
inline constexpr int kParameters = 0;
template <class V, class... Parameters>
inline constexpr int kParameters<V (*)(Parameters...)> = sizeof...(Parameters);

template <class Functor>
inline constexpr int kArity = kParameters<decltype(&Functor::template apply<int>)>;

template <class V>
inline constexpr bool kIsFloat = std::is_floating_point_v<typename V::Element>;
template <class V>
inline constexpr int kBits = 8 * sizeof(typename V::Element);

// clang-format off

// Arithmetic

RT_FUNCTOR(Add, (V a, V b, V alpha) { return fma(b, alpha, a); });
RT_FUNCTOR(Subtract, (V a, V b, V alpha) { return fma(b, -alpha, a); });
RT_FUNCTOR(Multiply, (V a, V b) { return a * b; });
RT_FUNCTOR(Divide, (V a, V b) { return a / b; });
RT_FUNCTOR(Negate, (V x) { return -x; });
RT_FUNCTOR(Abs, (V x) { return abs(x); });
RT_FUNCTOR(Sign, (V x) { return select(x > 0, V(1), select(x < 0, V(-1), V(0))); });
RT_FUNCTOR(Square, (V x) { return x * x; });
RT_FUNCTOR(Cube, (V x) { return x * x * x; });
RT_FUNCTOR(Reciprocal, (V x) { return 1 / x; });
RT_FUNCTOR(Maximum, (V a, V b) { return select(is_nan(a), a, max(a, b)); });
RT_FUNCTOR(Minimum, (V a, V b) { return select(is_nan(a), a, min(a, b)); });
RT_FUNCTOR(ClampMin, (V x, V low) { return Maximum::apply(low, x); });
RT_FUNCTOR(ClampMax, (V x, V high) { return Minimum::apply(high, x); });
RT_FUNCTOR(Clamp, (V x, V low, V high) { return ClampMax::apply(ClampMin::apply(x, low), high); });
RT_FUNCTOR(Where, (V condition, V a, V b) { return select(condition == 0, b, a); });
RT_FUNCTOR(AddProduct, (V x, V a, V b, V value) { return fma(value * a, b, x); });
RT_FUNCTOR(AddQuotient, (V x, V a, V b, V value) { return x + value * a / b; });
RT_FUNCTOR(Blend, (V x, V beta, V a, V b, V alpha) { return fma(alpha * a, b, beta * x); });
RT_FUNCTOR(ScaleShift, (V x, V scale, V shift) { return fma(x, scale, shift); });
RT_FUNCTOR(NormScale, (V weight, V variance, V epsilon) { return weight / sqrt(variance + epsilon); });

// Starts from the nearer end, so that weights 0 and 1 are exact.
RT_FUNCTOR(Lerp, (V start, V end, V weight) {
  const auto near_start = abs(weight) < 0.5;
  return fma(select(near_start, weight, weight - 1), end - start, select(near_start, start, end));
});

RT_FUNCTOR(Ceil, (V x) { if constexpr (kIsFloat<V>) return ceil(x); else return x; });
RT_FUNCTOR(Floor, (V x) { if constexpr (kIsFloat<V>) return floor(x); else return x; });
RT_FUNCTOR(Round, (V x) { if constexpr (kIsFloat<V>) return rint(x); else return x; });
RT_FUNCTOR(Trunc, (V x) { if constexpr (kIsFloat<V>) return trunc(x); else return x; });
RT_FUNCTOR(Fraction, (V x) { return x - trunc(x); });

// Integer division traps on a divisor of 0, which only padding holds, and on the lowest number
// over -1.
RT_FUNCTOR(DivideTrunc, (V a, V b) {
  if constexpr (kIsFloat<V>) return trunc(a / b);
  else return select(b == -1, -a, a / select((b == 0) | (b == -1), V(1), b));
});
RT_FUNCTOR(Fmod, (V a, V b) {
  if constexpr (kIsFloat<V>) return fmod(a, b);
  else return a % select((b == 0) | (b == -1), V(1), b);
});

// Where rounding the quotient down differs from rounding it towards zero.
template <class V>
RT_FUNCTOR_CODE inline auto opposes(V rest, V divisor) {
  return (rest != 0) & ((rest < 0) ^ (divisor < 0));
}
RT_FUNCTOR(Remainder, (V a, V b) {
  const V rest = Fmod::apply(a, b);
  return select(opposes(rest, b), rest + b, rest);
});
RT_FUNCTOR(DivideFloor, (V a, V b) {
  if constexpr (kIsFloat<V>) {
    // As Python does: a - rest is a multiple of b, so the quotient is all but an integer.
    const V rest = fmod(a, b), near = (a - rest) / b;
    const V quotient = select(opposes(rest, b), near - 1, near), whole = floor(quotient);
    const V rounded = select(quotient - whole > 0.5, whole + 1, whole);
    return select(b == 0, a / b, select(quotient == 0, copysign(V(0), a / b), rounded));
  } else {
    const V quotient = DivideTrunc::apply(a, b);
    return select(opposes(a - quotient * b, b), quotient - 1, quotient);
  }
});

RT_FUNCTOR(Power, (V base, V exponent) {
  if constexpr (kIsFloat<V>) {
    return pow(base, exponent);
  } else {
    // To a negative power, only 1 and -1 do not truncate to 0.
    V result = select((exponent < 0) & (abs(base) != 1), V(0), V(1));
    for (V bits = select(exponent < 0, exponent & 1, exponent); any(bits != 0); bits = bits >> 1) {
      result = select((bits & 1) != 0, result * base, result);
      base = base * base;
    }
    return result;
  }
});

// Math

RT_FUNCTOR(Exp, (V x) { return exp(x); });
RT_FUNCTOR(Expm1, (V x) { return expm1(x); });
RT_FUNCTOR(Log, (V x) { return log(x); });
RT_FUNCTOR(Log1p, (V x) { return log1p(x); });
// Equal infinities have no difference.
RT_FUNCTOR(LogAddExp, (V a, V b) {
  return Maximum::apply(a, b) + log1p(exp(select(a == b, V(0), -abs(a - b))));
});
RT_FUNCTOR(Sqrt, (V x) { return sqrt(x); });
RT_FUNCTOR(Rsqrt, (V x) { return 1 / sqrt(x); });
RT_FUNCTOR(Erf, (V x) { return erf(x); });
RT_FUNCTOR(Lgamma, (V x) { return lgamma(x); });
RT_FUNCTOR(Sin, (V x) { return sin(x); });
RT_FUNCTOR(Cos, (V x) { return cos(x); });
RT_FUNCTOR(Tan, (V x) { return tan(x); });
RT_FUNCTOR(Asin, (V x) { return asin(x); });
RT_FUNCTOR(Acos, (V x) { return acos(x); });
RT_FUNCTOR(Atan, (V x) { return atan(x); });
RT_FUNCTOR(Atan2, (V y, V x) { return atan2(y, x); });
RT_FUNCTOR(Sinh, (V x) { return sinh(x); });
RT_FUNCTOR(Cosh, (V x) { return cosh(x); });
RT_FUNCTOR(Tanh, (V x) { return tanh(x); });
RT_FUNCTOR(Asinh, (V x) { return asinh(x); });
RT_FUNCTOR(Acosh, (V x) { return acosh(x); });
RT_FUNCTOR(Atanh, (V x) { return atanh(x); });

// Activations

RT_FUNCTOR(Relu, (V x) { return max(V(0), x); });
RT_FUNCTOR(Relu6, (V x) { return min(V(6), max(V(0), x)); });
RT_FUNCTOR(LeakyRelu, (V x, V slope) { return select(x > 0, x, x * slope); });
RT_FUNCTOR(Elu, (V x, V alpha) { return select(x > 0, x, expm1(x) * alpha); });
RT_FUNCTOR(Sigmoid, (V x) { return 1 / (1 + exp(-x)); });
RT_FUNCTOR(Silu, (V x) { return x / (1 + exp(-x)); });
RT_FUNCTOR(HardSigmoid, (V x) { return Relu6::apply(x + 3) / 6; });
RT_FUNCTOR(HardSwish, (V x) { return x * Relu6::apply(x + 3) / 6; });
RT_FUNCTOR(Gelu, (V x) { return x * normal_cdf(x); });

// (1 + tanh(u)) / 2 is sigmoid(2u), for u = sqrt(2 / pi) * (x + 0.044715 x^3).
RT_FUNCTOR(GeluTanh, (V x) {
  constexpr double kScale = -2 * 0.7978845608028654;
  return x / (1 + exp(x * fma(x * x, kScale * 0.044715, kScale)));
});

// tanh(log(1 + e)) is n / (n + 2), for n = e * (e + 2). Past x = 20 it is 1 in every precision.
RT_FUNCTOR(Mish, (V x) {
  const V e = exp(min(V(20), x)), n = e * (e + 2);
  return x * (n / (n + 2));
});
RT_FUNCTOR(Softplus, (V x, V beta, V threshold) {
  return select(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
});

// Comparisons

RT_FUNCTOR(Equal, (V a, V b) { return select(a == b, V(1), V(0)); });
RT_FUNCTOR(NotEqual, (V a, V b) { return select(a != b, V(1), V(0)); });
RT_FUNCTOR(Less, (V a, V b) { return select(a < b, V(1), V(0)); });
RT_FUNCTOR(AtMost, (V a, V b) { return select(a <= b, V(1), V(0)); });
RT_FUNCTOR(Greater, (V a, V b) { return select(a > b, V(1), V(0)); });
RT_FUNCTOR(AtLeast, (V a, V b) { return select(a >= b, V(1), V(0)); });
RT_FUNCTOR(IsClose, (V a, V b, V distance, V allowed, V equal_nan) {
  const auto finite = distance <= std::numeric_limits<typename V::Element>::max();
  const auto both_nan = (equal_nan != 0) & is_nan(a) & is_nan(b);
  return select((a == b) | (finite & (distance <= allowed)) | both_nan, V(1), V(0));
});

// Bits

RT_FUNCTOR(And, (V a, V b) { return a & b; });
RT_FUNCTOR(Or, (V a, V b) { return a | b; });
RT_FUNCTOR(Xor, (V a, V b) { return a ^ b; });
RT_FUNCTOR(Not, (V x) { return kBits<V> == 8 ? x ^ 1 : ~x; });

// A count that is negative or too large shifts everything out.
RT_FUNCTOR(ShiftLeft, (V x, V count) {
  return select((count & -kBits<V>) == 0, x << (count & (kBits<V> - 1)), V(0));
});
RT_FUNCTOR(ShiftRight, (V x, V count) {
  return x >> select((count & -kBits<V>) == 0, count, V(kBits<V> - 1));
});

// clang-format on

#undef RT_FUNCTOR

}  // namespace rt::functors
