// The tasks of volumes, resampling and padding.
#pragma once

#include "common/fused_tasks.h"

namespace rt {

// Per spatial axis: depth, height, then width.
using AxisTriple = std::array<int64_t, 3>;

// A ConvolutionTask of [batch, channels, depth, height, width] tensors. The epilogue has no bias if
// the task has one, and its residual has the strides of `out`.
struct VolumeConvolutionTask {
  const Tensor& out;
  const Tensor& input;
  const Tensor& weight;
  const Tensor* bias;
  AxisTriple stride, padding, dilation;
  int64_t groups;
  Epilogue epilogue = {};
};

// A PoolTask of [batch, channels, depth, height, width] tensors.
struct VolumePoolTask {
  ReduceOp op;
  const Tensor& out;
  const Tensor& input;
  std::array<std::vector<PoolWindow>, 3> windows;
  AxisTriple dilation;
};

// Along one axis, each output is the weighted sum of `count` inputs: 1, 2 or 4, the same or
// neighbours. A single one has the weight 1.
struct Taps {
  int count = 1;
  std::vector<int64_t> indices;  // [outputs][count]
  std::vector<double> weights;
};

// Places in images, which span -1 to 1 along each axis.
struct Grid {
  Tensor points;  // [images, points, x and y]
  bool align_corners;
  bool clamps;  // Otherwise zeros lie around the images.
};

// Contiguous [volumes, depth, height, width, channels] tensors. Depth has at most two taps.
// With a grid instead of taps, it samples [images, channels, height, width] bilinearly into a
// contiguous [images, channels, points], and all are float32 or all float64.
struct InterpolateTask {
  const Tensor& out;
  const Tensor& input;
  std::array<Taps, 3> taps;
  const Grid* grid = nullptr;
};

enum class PadMode { Constant, Reflect, Replicate, Circular };

// Contiguous tensors of one dtype. Along each dimension the input starts at `before`, which may be
// negative, and `mode` says what lies around it. Some of the input remains, and no reflection or
// wrapping passes its other end.
struct PadTask {
  const Tensor& out;
  const Tensor& input;
  Dims before;
  PadMode mode;
  Scalar value;
};

}  // namespace rt
