// Winograd's method on filters that were not packed beforehand.
#pragma once

#include <functional>

#include "cpu/convolution/channels_last.h"

namespace rt::cpu::RT_ISA {

// All filters, as PackedConvolutionTask takes them for squares of 4x4. They are those of volumes,
// whose taps along the depth become further channels.
//
// Undefined if a tap is so large that it would spoil others, or if all are whole numbers: such
// filters count things, and their sums are expected to be exact.
Tensor transform_filters(const Tensor& weight);

// points[point][square][channel] times some filters, which are transformed a cacheful at a time.
struct PointProducts {
  const Tensor& weight;  // Dense, in either memory format.
  int64_t first_filter, filters, squares;
  const float* points;
  int64_t plane;  // From one point to the next.
  // Takes products[point][square][filter] for some of the filters, while they are in the cache.
  std::function<void(int64_t first_filter, int64_t filters, const float* products, int64_t plane)>
      finish;
};

// What decides whether filters are refused, as by transform_filters.
struct FilterTraits {
  bool is_tame = true, has_fractions = false;
};

// On the calling thread.
template <int Outputs>
FilterTraits multiply_points(const PointProducts& task);

// The most squares for one call of it. With more, the points leave the cache.
inline constexpr int64_t kMostSquares = 56;

// In multiply-adds: a multiply-add of these thin matmuls, transforming a value, changing its
// layout, and writing a transformed weight and reading it back, within the cache or ahead.
inline constexpr double kProductCost = 1.2, kTransformCost = 12, kLayoutCost = 20;
inline constexpr double kWeightCost = 8, kAheadCost = 40;
inline constexpr double kMargin = 0.85;  // The direct way rounds less.

// Squares of 2x2 or 4x4 with multiply_points, or of 4x4 with transform_filters.
enum class Method { Direct, SmallSquares, LargeSquares, TransformedAhead };
Method cheapest_method(const ConvolutionTask& task);

// As convolve_by_winograd, where `task.packed` is the filters as torch keeps them and the input has
// any layout. The sums are multiplied by `scale`, unless it is null. Returns false, with the
// output undefined, if the filters are refused.
bool convolve_unpacked_by_winograd(const PackedConvolutionTask& task, Method method,
                                   const float* scale, const float* bias);

}  // namespace rt::cpu::RT_ISA
