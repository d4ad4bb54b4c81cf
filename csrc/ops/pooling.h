// What pooling and its gradients share.
#pragma once

#include "common/image_tasks.h"
#include "ops/images.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/strides.h"

namespace rt::ops {

// Along the depth, the height and the width. An axis that the input lacks has one window.
using Windows = std::array<std::vector<PoolWindow>, 3>;

// The input of a call, with a batch and at least two axes.
struct Pooled {
  Pooled(const Call& call, int axes)
      : original(call.tensor(0)),
        axes(axes),
        images(as_images(original, axes)),
        format(original.rank() == axes + 2 ? suggested_format(images) : MemoryFormat::Contiguous) {}

  int64_t size(int axis) const { return axis + axes < 3 ? 1 : images.size(axis - 3); }

  Tensor empty(const AxisTriple& sizes) const {
    Dims shape = images.shape();
    std::copy(sizes.end() - (shape.size() - 2), sizes.end(), shape.begin() + 2);
    return Tensor::empty(images.device(), shape, format_strides(shape, format), images.dtype());
  }

  // Some of torch's functions give a contiguous result whatever the input's layout.
  Tensor pool(ReduceOp op, Windows windows, bool keeps_layout,
              AxisTriple dilation = {1, 1, 1}) const {
    auto& [zs, ys, xs] = windows;
    const Tensor input = as_contiguous(images, format);
    const Tensor out = empty({std::ssize(zs), std::ssize(ys), std::ssize(xs)});
    if (axes == 3) {
      launch(VolumePoolTask{op, out, input, std::move(windows), dilation});
    } else {
      launch(PoolTask{op, out, input, {std::move(ys), std::move(xs)}, {dilation[1], dilation[2]}});
    }
    return like_original(keeps_layout ? out : as_contiguous(out), original, axes);
  }

  const Tensor& original;
  const int axes;
  const Tensor images;
  MemoryFormat format;
};

// For calls that begin with input, kernel_size, stride, padding. A divisor counts the padding.
Windows sliding_windows(const Call& call, const Pooled& input, AxisTriple dilation, bool ceil_mode);
// For those that go on with ceil_mode, count_include_pad and perhaps divisor_override.
Windows averaging_windows(const Call& call, const Pooled& input);

// For calls that begin with input, output_size.
AxisTriple adaptive_counts(const Call& call, const Pooled& input);
Windows adaptive_windows(const Pooled& input, const AxisTriple& counts);

}  // namespace rt::ops
