// Winograd's convolution: a square of Outputs x Outputs results of a 3x3 filter from one product
// at each of (Outputs + 2)^2 points, where the direct way takes nine for each result.
//
// Along one axis, the filter and the input are evaluated as polynomials at a few nodes and at
// infinity, multiplied there, and interpolated. The square applies that to rows, then to columns.
#pragma once

#include <array>

namespace rt {

// The transform mixes a filter's taps, so one that is huge or not finite would spoil the others.
inline constexpr double kLargestWinogradTap = 1 << 15;

template <int Outputs>
struct Winograd;

template <>
struct Winograd<2> {
  static constexpr std::array<double, 3> kNodes = {0, 1, -1};

  template <class V>
  [[gnu::always_inline]] static std::array<V, 4> from_input(const std::array<V, 4>& x) {
    return {x[2] - x[0], x[2] + x[1], x[2] - x[1], x[3] - x[1]};
  }
  template <class V>
  [[gnu::always_inline]] static std::array<V, 2> to_output(const std::array<V, 4>& m) {
    return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]};
  }
};

template <>
struct Winograd<4> {
  // Nodes on either side of 1 keep the powers closer than the usual 1 and 2, and so round less.
  static constexpr double a = 0.625, b = 1.5, aa = a * a, bb = b * b;
  static constexpr std::array<double, 5> kNodes = {0, a, -a, b, -b};

  template <class V>
  [[gnu::always_inline]] static std::array<V, 6> from_input(const std::array<V, 6>& x) {
    const V even_a = fma(x[2], -bb, x[4]), odd_a = fma(x[1], -bb, x[3]);
    const V even_b = fma(x[2], -aa, x[4]), odd_b = fma(x[1], -aa, x[3]);
    return {fma(fma(x[0], -bb, x[2]), -aa, even_a),
            fma(odd_a, a, even_a),
            fma(odd_a, -a, even_a),
            fma(odd_b, b, even_b),
            fma(odd_b, -b, even_b),
            fma(odd_a, -aa, fma(x[3], -bb, x[5]))};
  }
  template <class V>
  [[gnu::always_inline]] static std::array<V, 4> to_output(const std::array<V, 6>& m) {
    const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, fma(odd_a, a, odd_b * b), fma(even_a, aa, even_b * bb),
            fma(odd_a, aa * a, fma(odd_b, bb * b, m[5]))};
  }
};

// What tap 0, 1 or 2 of a filter contributes to a point. It carries the interpolation's divisor.
template <int Outputs>
constexpr double winograd_tap_factor(int point, int tap) {
  constexpr auto kNodes = Winograd<Outputs>::kNodes;
  if (point == Outputs + 1) return tap == 2;
  double factor = 1;
  for (int i = 0; i < tap; ++i) factor *= kNodes[point];
  for (double other : kNodes) factor /= other == kNodes[point] ? 1 : kNodes[point] - other;
  return factor;
}

}  // namespace rt
