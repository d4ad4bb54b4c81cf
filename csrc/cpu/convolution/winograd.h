// Winograd's method on filters that were not packed beforehand.
#pragma once

#include "cpu/convolution/channels_last.h"

namespace rt::cpu::RT_ISA {

// All filters, as PackedConvolutionTask takes them for squares of 4x4. They are those of volumes,
// whose taps along the depth become further channels.
//
// Undefined if a tap is so large that it would spoil others, or if all are whole numbers: such
// filters count things, and their sums are expected to be exact.
Tensor transform_filters(const Tensor& weight);

// products[point][square][filter] = points[point][square][channel] times the transformed filters.
struct PointProducts {
  const Tensor& weight;  // Dense, in either memory format.
  int64_t squares;
  const float* points;
  float* products;
  int64_t plane;  // From one point to the next, in both.
};

// Transforms the filters a cacheful at a time. False for those that transform_filters refuses.
template <int Outputs>
bool multiply_points(const PointProducts& task);

// In multiply-adds: a multiply-add of these thin matmuls, transforming a value, changing its
// layout, and writing a transformed weight and reading it back, within the cache or ahead.
inline constexpr double kProductCost = 1.2, kTransformCost = 12, kLayoutCost = 20;
inline constexpr double kWeightCost = 8, kAheadCost = 40;
inline constexpr double kMargin = 0.85;  // The direct way rounds less.

// Squares of 2x2 or 4x4 with multiply_points, or of 4x4 with transform_filters.
enum class Method { Direct, SmallSquares, LargeSquares, TransformedAhead };
Method cheapest_method(const ConvolutionTask& task);

// As convolve_by_winograd, where `task.packed` is the filters as torch keeps them and the input has
// any layout. The sums are multiplied by `scale`, unless it is null. Returns false, and writes
// nothing, if the filters are refused.
bool convolve_unpacked_by_winograd(const PackedConvolutionTask& task, Method method,
                                   const float* scale, const float* bias);

}  // namespace rt::cpu::RT_ISA
