// What convolution and pooling share: every input is seen as [batch, channels, height, width],
// or with a depth before the height if it has three axes.
#pragma once

#include "common/kernels.h"
#include "ops/strides.h"

namespace rt::ops {

// `tensor` has `axes` spatial dimensions, 1 to 3, and perhaps no batch.
inline Tensor as_images(const Tensor& tensor, int axes) {
  require(tensor.rank() == axes + 1 || tensor.rank() == axes + 2, "the input has the wrong rank");
  require_supported(tensor.numel() > 0, "the input is empty");
  const Tensor batched = tensor.rank() == axes + 1 ? tensor.unsqueeze(0) : tensor;
  return axes == 1 ? batched.unsqueeze(2) : batched;
}

// Drops the dimensions that as_images added to `original`.
inline Tensor like_original(const Tensor& images, const Tensor& original, int axes) {
  const Tensor batched = axes == 1 ? images.select(2, 0) : images;
  return original.rank() == axes + 1 ? batched.select(0, 0) : batched;
}

// The layout that torch gives the result of a convolution. Along one axis it first asks for a
// contiguous input, whose dimensions of size 1 can still make it look channels-last.
inline MemoryFormat convolved_format(const Tensor& input, const Tensor& weight, int axes) {
  const MemoryFormat format = suggested_format(weight);
  const bool is_copied = axes == 1 && !input.is_contiguous();
  return is_copied || format == MemoryFormat::ChannelsLast ? format : suggested_format(input);
}

// One value for every axis, or one for all. The first axes, if absent, get `least`.
template <int Count>
std::array<int64_t, Count> per_axis(const Dims& values, int axes, int64_t least) {
  require(values.size() == 1 || values.size() == axes, "a list has the wrong length");
  std::array<int64_t, Count> all;
  all.fill(least);
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t value = all[Count - axes + axis] = values[values.size() == 1 ? 0 : axis];
    require(value >= least, "a size is out of range");
    require_supported(value < (1 << 30), "a size is 2^30 or more");
  }
  return all;
}

inline AxisPair axis_pair(const Dims& values, int axes, int64_t least) {
  return per_axis<2>(values, axes, least);
}

}  // namespace rt::ops
