#include "ops/pooling.h"
#include "ops/wide_floats.h"

namespace rt::ops {
namespace {

// The kernel's vectors run across signals, and it transposes them to get there.
void leave_signals_to_torch(const Pooled& input, bool is_slower_anyway = false) {
  const int64_t elements = input.images.numel(), signals = elements / input.size(2);
  require_worthwhile(input.axes > 1 || elements <= 4096 || (signals >= 12 && !is_slower_anyway),
                     "the signals are few, or long beside their windows");
}

template <int Axes>
Result max_pool(const Call& call) {
  require_supported(!call.flag(6), "indices are wanted");
  Pooled input(call, Axes);
  const Tensor& images = input.images;
  if (Axes == 3 && input.original.rank() == 4 && !images.is_contiguous() &&
      images.permute({0, 2, 3, 4, 1}).is_contiguous()) {
    input.format = MemoryFormat::ChannelsLast3d;
  }
  require(Axes < 3 || suggested_format(input.original) != MemoryFormat::ChannelsLast,
          "the memory format is that of images");
  // torch's vectors run along a contiguous signal, once for each tap.
  leave_signals_to_torch(input, images.is_contiguous() && input.size(2) > 64 &&
                                    per_axis<3>(call.get<Dims>(1), Axes, 1)[2] < 8);
  const AxisTriple dilation = per_axis<3>(call.get<Dims>(4), Axes, 1);
  return input.pool(ReduceOp::Max, sliding_windows(call, input, dilation, call.flag(5)), Axes > 1,
                    dilation);
}

template <int Axes>
Result avg_pool(const Call& call) {
  const Pooled input(call, Axes);
  leave_signals_to_torch(input);
  return input.pool(ReduceOp::Sum, averaging_windows(call, input), Axes < 3);
}

template <ReduceOp Op, int Axes>
Result adaptive_pool(const Call& call) {
  require_supported(Op == ReduceOp::Sum || !call.flag(2), "indices are wanted");
  Pooled input(call, Axes);
  const AxisTriple counts = adaptive_counts(call, input);
  if (counts == AxisTriple{1, 1, 1}) {
    if (Op == ReduceOp::Max && Axes == 3) input.format = MemoryFormat::Contiguous;
    const Tensor out = input.empty(counts);
    const double divisor = Op == ReduceOp::Sum ? input.images.numel() / out.numel() : 1;
    launch(ReduceTask{Op, widened(out.dtype()), out, input.images, nullptr, divisor});
    return like_original(out, input.original, Axes);
  }
  leave_signals_to_torch(input);
  return input.pool(Op, adaptive_windows(input, counts), Axes < 3);
}

}  // namespace

Windows sliding_windows(const Call& call, const Pooled& input, AxisTriple dilation,
                        bool ceil_mode) {
  const AxisTriple kernel = per_axis<3>(call.get<Dims>(1), input.axes, 1);
  const Dims given_stride = call.get_or(2, Dims{});
  const AxisTriple stride =
      given_stride.empty() ? kernel : per_axis<3>(given_stride, input.axes, 1);
  const AxisTriple padding = per_axis<3>(call.get<Dims>(3), input.axes, 0);
  Windows windows;
  for (int axis : {0, 1, 2}) {
    const int64_t size = input.size(axis), pad = padding[axis], step = dilation[axis];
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

Windows averaging_windows(const Call& call, const Pooled& input) {
  Windows windows = sliding_windows(call, input, {1, 1, 1}, call.flag(4));
  const AxisTriple kernel = per_axis<3>(call.get<Dims>(1), input.axes, 1);
  const bool overrides = input.axes > 1 && call.has(6);
  require(!overrides || call.integer(6) != 0, "the divisor is zero");
  for (int axis : {0, 1, 2}) {
    require(input.axes < 3 || kernel[axis] <= input.size(axis),
            "the window is larger than the input");
    for (PoolWindow& window : windows[axis]) {
      if (!call.flag(5)) window.divisor = window.count;
      if (overrides) window.divisor = axis == 1 ? call.integer(6) : 1;
    }
  }
  return windows;
}

AxisTriple adaptive_counts(const Call& call, const Pooled& input) {
  const Dims* sizes = call.get_if<Dims>(1);
  require(!sizes || sizes->size() == input.axes, "a list has the wrong length");
  Dims wanted = sizes ? *sizes : Dims::filled(input.axes, call.integer(1));
  for (int i = 0; sizes && input.axes > 1 && i < input.axes; ++i) {
    if (wanted[i] == kGap) wanted[i] = input.size(3 - input.axes + i);
  }
  return per_axis<3>(wanted, input.axes, 1);
}

Windows adaptive_windows(const Pooled& input, const AxisTriple& counts) {
  Windows windows;
  for (int axis : {0, 1, 2}) {
    const int64_t size = input.size(axis), count = counts[axis];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = i * size / count, length = ceil_div((i + 1) * size, count) - first;
      windows[axis].push_back({first, length, length});
    }
  }
  return windows;
}

OpList pooling_ops() {
  using enum ReduceOp;
  // clang-format off
  constexpr const char* kMax = "input: tensor, kernel_size: ints, stride: ints|none = None, padding: ints = 0, dilation: ints = 1, ceil_mode: bool = False, return_indices: bool = False";
  constexpr const char* kAverage = "input: tensor, kernel_size: ints, stride: ints|none = None, padding: ints = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int|none = None";
  OpList ops = {
    {"max_pool1d", kFloats, kMax, max_pool<1>},
    {"max_pool2d", kFloats, kMax, max_pool<2>},
    {"max_pool3d", kFloats, kMax, max_pool<3>},
    {"avg_pool1d", kFloats, "input: tensor, kernel_size: ints, stride: ints|none = None, padding: ints = 0, ceil_mode: bool = False, count_include_pad: bool = True", avg_pool<1>},
    {"avg_pool2d", kFloats, kAverage, avg_pool<2>},
    {"avg_pool3d", kWideFloats, kAverage, avg_pool<3>},
  };
  for (const char* signature : {"input: tensor, output_size: int", "input: tensor, output_size: ints|gaps"}) {
    ops.emplace_back("adaptive_avg_pool1d", kFloats, signature, adaptive_pool<Sum, 1>);
    ops.emplace_back("adaptive_avg_pool2d", kFloats, signature, adaptive_pool<Sum, 2>);
    ops.emplace_back("adaptive_avg_pool3d", kFloats, signature, adaptive_pool<Sum, 3>);
  }
  // torch's functions of these names that have no `return_indices` always return them.
  for (const char* signature : {"input: tensor, output_size: int, return_indices: bool", "input: tensor, output_size: ints|gaps, return_indices: bool"}) {
    ops.emplace_back("adaptive_max_pool1d", kFloats, signature, adaptive_pool<Max, 1>);
    ops.emplace_back("adaptive_max_pool2d", kFloats, signature, adaptive_pool<Max, 2>);
    ops.emplace_back("adaptive_max_pool3d", kFloats, signature, adaptive_pool<Max, 3>);
  }
  // clang-format on
  return ops;
}

}  // namespace rt::ops
