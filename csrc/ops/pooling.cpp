#include "ops/images.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

using Windows = std::array<std::vector<PoolWindow>, 2>;

Tensor pool(ReduceOp op, const Tensor& input, Windows windows, AxisPair dilation = {1, 1}) {
  const MemoryFormat format =
      input.rank() == 4 ? suggested_format(input) : MemoryFormat::Contiguous;
  const Tensor images = as_contiguous(as_images(input, 2), format);
  const Dims shape{images.size(0), images.size(1), std::ssize(windows[0]), std::ssize(windows[1])};
  const Tensor out =
      Tensor::empty(input.device(), shape, format_strides(shape, format), input.dtype());
  launch(PoolTask{op, out, images, std::move(windows), dilation});
  return like_original(out, input, 2);
}

// For calls that begin with input, kernel_size, stride, padding. A divisor counts the padding.
Windows sliding_windows(const Call& call, AxisPair dilation, bool ceil_mode) {
  const Tensor images = as_images(call.tensor(0), 2);
  const AxisPair kernel = axis_pair(call.get<Dims>(1), 2, 1);
  const Dims given_stride = call.get_or(2, Dims{});
  const AxisPair stride = given_stride.empty() ? kernel : axis_pair(given_stride, 2, 1);
  const AxisPair padding = axis_pair(call.get<Dims>(3), 2, 0);
  Windows windows;
  for (int axis : {0, 1}) {
    const int64_t size = images.size(2 + axis), pad = padding[axis], step = dilation[axis];
    const int64_t slack = size + 2 * pad - step * (kernel[axis] - 1) - 1;
    const int64_t reach = ceil_mode ? slack + stride[axis] - 1 : slack;
    require(2 * pad <= kernel[axis] && reach >= 0, "the window does not suit the input");
    const int64_t count = reach / stride[axis] + 1;
    // No window starts in the padding at the end.
    for (int64_t i = 0, start = -pad; i < count && start < size; ++i, start += stride[axis]) {
      const int64_t skipped = start < 0 ? ceil_div(-start, step) : 0;
      const int64_t inside = std::min(kernel[axis], ceil_div(size - start, step)) - skipped;
      require_supported(inside > 0, "a window holds only padding");
      windows[axis].push_back(
          {start + skipped * step, inside, std::min(kernel[axis], size + pad - start)});
    }
  }
  return windows;
}

Result max_pool2d(const Call& call) {
  require_supported(!call.flag(6), "indices are wanted");
  const AxisPair dilation = axis_pair(call.get<Dims>(4), 2, 1);
  return pool(ReduceOp::Max, call.tensor(0), sliding_windows(call, dilation, call.flag(5)),
              dilation);
}

Result avg_pool2d(const Call& call) {
  Windows windows = sliding_windows(call, {1, 1}, call.flag(4));
  require(!call.has(6) || call.integer(6) != 0, "the divisor is zero");
  for (int axis : {0, 1}) {
    for (PoolWindow& window : windows[axis]) {
      if (!call.flag(5)) window.divisor = window.count;
      if (call.has(6)) window.divisor = axis == 0 ? call.integer(6) : 1;
    }
  }
  return pool(ReduceOp::Sum, call.tensor(0), std::move(windows));
}

Result adaptive_avg_pool2d(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor images = as_images(input, 2);
  const Dims* sizes = call.get_if<Dims>(1);
  require(!sizes || sizes->size() == 2, "a list has the wrong length");
  Dims wanted = sizes ? *sizes : Dims::filled(2, call.integer(1));
  for (int axis : {0, 1}) {
    if (sizes && wanted[axis] == kGap) wanted[axis] = images.size(2 + axis);
  }
  const AxisPair counts = axis_pair(wanted, 2, 1);
  if (counts == AxisPair{1, 1}) {
    const Dims shape{images.size(0), images.size(1), 1, 1};
    const MemoryFormat format =
        input.rank() == 4 ? suggested_format(input) : MemoryFormat::Contiguous;
    const Tensor out =
        Tensor::empty(input.device(), shape, format_strides(shape, format), input.dtype());
    const double area = images.size(2) * images.size(3);
    launch(ReduceTask{ReduceOp::Sum, widened(input.dtype()), out, images, nullptr, area});
    return like_original(out, input, 2);
  }
  Windows windows;
  for (int axis : {0, 1}) {
    const int64_t size = images.size(2 + axis), count = counts[axis];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = i * size / count, length = ceil_div((i + 1) * size, count) - first;
      windows[axis].push_back({first, length, length});
    }
  }
  return pool(ReduceOp::Sum, input, std::move(windows));
}

}  // namespace

OpList pooling_ops() {
  return {
      {"max_pool2d", kFloats,
       "input: tensor, kernel_size: ints, stride: ints|none = None, padding: ints = 0, "
       "dilation: ints = 1, ceil_mode: bool = False, return_indices: bool = False",
       max_pool2d},
      {"avg_pool2d", kFloats,
       "input: tensor, kernel_size: ints, stride: ints|none = None, padding: ints = 0, "
       "ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int|none = None",
       avg_pool2d},
      {"adaptive_avg_pool2d", kFloats, "input: tensor, output_size: int", adaptive_avg_pool2d},
      {"adaptive_avg_pool2d", kFloats, "input: tensor, output_size: ints|gaps",
       adaptive_avg_pool2d},
  };
}

}  // namespace rt::ops
