// Rearranges filters during a call, for the kernels whose lanes are output channels.
#pragma once

#include <array>
#include <vector>

#include "common/fused_tasks.h"
#include "common/winograd.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {

// The even or the odd units of `a`, then those of `b`, within each run of `Span` lanes.
template <int Unit, int Span, int Odd, int... Lane>
RT_INLINE Vec<float> deinterleave(Vec<float> a, Vec<float> b, std::integer_sequence<int, Lane...>) {
  constexpr int kHalf = Span / 2, kLanes = sizeof...(Lane);
  return __builtin_shufflevector(a.raw, b.raw,
                                 (Lane % Span / kHalf * kLanes + Lane / Span * Span +
                                  (Lane % kHalf / Unit * 2 + Odd) * Unit + Lane % Unit)...);
}

// Calls `use(i, column)` for each column of a square of one vector's side.
template <class Use>
RT_INLINE void for_each_column(const float* square, int64_t row_stride, Use use) {
  using V = Vec<float>;
  constexpr int kLanes = V::kLanes, kGroup = 4;
  constexpr std::make_integer_sequence<int, kLanes> kEach;
  V rows[kLanes];
  unrolled<kLanes>([&](int i) { rows[i] = V::load(square + i * row_stride); });
  const auto shuffle = [&]<int Unit, int Span>() __attribute__((always_inline)) {
    V next[kLanes];
    unrolled<kLanes / 2>([&](int i) {
      next[i] = deinterleave<Unit, Span, 0>(rows[2 * i], rows[2 * i + 1], kEach);
      next[kLanes / 2 + i] = deinterleave<Unit, Span, 1>(rows[2 * i], rows[2 * i + 1], kEach);
    });
    unrolled<kLanes>([&](int i) { rows[i] = next[i]; });
  };
  // First within groups of 16 bytes, then whole groups: each is one instruction.
  shuffle.template operator()<1, kGroup>();
  shuffle.template operator()<1, kGroup>();
  if constexpr (kLanes >= 2 * kGroup) shuffle.template operator()<kGroup, kLanes>();
  if constexpr (kLanes >= 4 * kGroup) shuffle.template operator()<kGroup, kLanes>();
  unrolled<kLanes>([&](int i) { use(i, rows[i]); });
}

// Dense float32 filters, as the matrices of PackedConvolutionTask.
class FilterPacker {
 public:
  // `scale` is null, or a factor for each filter that can be read in whole vectors.
  FilterPacker(const Tensor& weight, const float* scale);

  int64_t depth() const { return std::ssize(places_); }
  // The last panel is padded with zeros.
  void pack(float* panels, int64_t first_filter, int64_t filters) const;
  // All of them, on all threads.
  Tensor packed(int64_t groups) const;

 private:
  const Tensor& weight_;
  const float* const scale_;
  std::vector<int64_t> places_;  // In a panel, of each element of a filter.
};

// One axis of Winograd's transform of a filter.
template <int Outputs>
RT_INLINE std::array<Vec<float>, Outputs + 2> transform_taps(Vec<float> a, Vec<float> b,
                                                             Vec<float> c) {
  std::array<Vec<float>, Outputs + 2> points;
  // The nodes are 0, pairs that differ in their sign, and infinity.
  const auto pair = [&]<int Point>() __attribute__((always_inline)) {
    constexpr float kA = winograd_tap_factor<Outputs>(Point, 0),
                    kB = winograd_tap_factor<Outputs>(Point, 1),
                    kC = winograd_tap_factor<Outputs>(Point, 2);
    const Vec<float> even = fma(a, kA, c * kC);
    points[Point] = fma(b, kB, even), points[Point + 1] = fma(b, -kB, even);
  };
  constexpr float kAtZero = winograd_tap_factor<Outputs>(0, 0);
  points.front() = a * kAtZero, points.back() = c;
  pair.template operator()<1>();
  if constexpr (Outputs == 4) pair.template operator()<3>();
  return points;
}

}  // namespace rt::cpu::RT_ISA
