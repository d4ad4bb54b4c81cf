// Training on images: norms over channels, pooling and convolution.
#pragma once

#include "common/image_tasks.h"

namespace rt {

// In the next two, tensors are contiguous and all float32 or all float64. Images are [samples,
// rows, channels, inner], and each group of consecutive channels of a sample is normalized as a
// whole. Batch norm has one sample, and a group for each channel.
struct GroupStatistics {
  const Tensor &mean, &variance;  // [samples, groups]. The variance is the biased one.
  double epsilon;
};

// Writes the statistics too.
struct BatchNormTask {
  const Tensor& out;
  const Tensor& input;
  const Tensor *weight, *bias;  // Null, or [channels].
  GroupStatistics statistics;
  const Tensor *running_mean, *running_variance;  // Null, or [groups] if there is one sample.
  double momentum;
};

struct BatchNormBackwardTask {
  const Tensor& out;        // Each sample's share of the weight's gradient: [samples, channels].
  const Tensor& grad_bias;  // Likewise.
  const Tensor* grad_input;
  const Tensor& grad;
  const Tensor& input;
  const Tensor* weight;
  GroupStatistics statistics;
  bool statistics_are_constant;  // They did not come from the input.
};

// In the rest, images are float32 [batch, channels, depth, height, width].
using WindowGrid = std::array<std::vector<PoolWindow>, 3>;

// Maxima, and as int32 of the same layout their positions in the input's channel. Of equal
// numbers the first wins, and of NaNs the last. All tensors are contiguous, or all channels-last.
struct PoolIndicesTask {
  const Tensor& out;
  const Tensor& indices;
  const Tensor& input;
  const WindowGrid& windows;
  AxisTriple dilation;
};

// Adds each gradient at its index. Without indices it is divided by its windows' divisors, and
// added all over them. The layouts are as above.
struct PoolBackwardTask {
  const Tensor& out;
  const Tensor& grad;
  const Tensor* indices;
  const WindowGrid& windows;
};

// The gradients that are not null. They and the weight are each contiguous or channels-last, and
// the weight's gradient has its strides.
struct ConvolutionBackwardTask {
  const Tensor *grad_input, *grad_weight;
  const Tensor& grad;
  const Tensor& input;
  const Tensor& weight;
  AxisTriple stride, padding, dilation;
  int64_t groups;
};

}  // namespace rt
