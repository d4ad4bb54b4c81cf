// A transposed convolution is an ordinary one for each phase of its stride: along an axis, output
// q * stride + phase is the sum over j of input[q - j] * weight[phase + j * stride]. Phases with
// the same number of taps run together, as further output channels.
#include <set>

#include "ops/images.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

// Along one axis, `count` phases from `first` on. Each has `taps` taps, and is computed for
// `positions` values of q from `start` on.
struct Phases {
  int64_t first, count, taps, start, positions;
};

// `count` elements along `dim`, from `first` on and `step` apart.
Tensor stepped(const Tensor& tensor, int dim, int64_t first, int64_t count, int64_t step) {
  const Tensor covered = tensor.narrow(dim, first, (count - 1) * step + 1);
  Dims shape = covered.shape(), strides = covered.strides();
  shape[dim] = count;
  strides[dim] *= step;
  return covered.as_strided(shape, strides);
}

struct TransposedConvolution {
  Tensor out, input;
  Tensor weight;  // [filters, height, width, channels of a group]
  const Tensor* bias;
  AxisPair stride, padding;
  int64_t groups;

  std::vector<Phases> phases_along(int axis) const {
    // The padding cuts the earlier phases one position later than the rest. Run together, each
    // phase computes one too many, which a short axis would feel.
    constexpr int64_t kShortAxis = 32;
    const int64_t step = stride[axis], taps = weight.size(1 + axis), pad = padding[axis];
    const bool is_short = input.size(2 + axis) < kShortAxis;
    const std::set<int64_t> ends{taps % step, is_short ? pad % step : 0, step};
    std::vector<Phases> all;
    int64_t first = 0;
    for (int64_t end : ends) {
      if (end == 0) continue;
      const int64_t own_taps = ceil_div(taps - first, step);
      const int64_t start = std::min(ceil_div(pad - (end - 1), step), own_taps - 1);
      const int64_t stop = ceil_div(out.size(2 + axis) + pad - first, step);
      if (stop > start) all.push_back({first, end - first, own_taps, start, stop - start});
      first = end;
    }
    return all;
  }

  void run(const Phases& ys, const Phases& xs) const {
    const int64_t filters = out.size(1), stacked = filters * ys.count * xs.count;

    const Tensor sums = empty({out.size(0), stacked, ys.positions, xs.positions});
    Tensor biases;
    if (bias) {
      biases = empty({stacked});
      launch(CopyTask{biases.view({filters, stacked / filters}), bias->unsqueeze(1)});
    }
    launch(ConvolutionTask{sums,
                           input,
                           filters_for(ys, xs),
                           bias ? &biases : nullptr,
                           {1, 1},
                           {ys.taps - 1 - ys.start, xs.taps - 1 - xs.start},
                           {1, 1},
                           groups});
    const Tensor by_phase =
        sums.view({out.size(0), filters, ys.count, xs.count, ys.positions, xs.positions});
    for (int64_t y = 0; y < ys.count; ++y) {
      for (int64_t x = 0; x < xs.count; ++x)
        interleave(by_phase.select(2, y).select(2, x), {ys.first + y, xs.first + x},
                   {ys.start, xs.start});
    }
  }

  Tensor empty(const Dims& shape) const { return Tensor::empty(out.device(), shape, out.dtype()); }

  // Channels-last, with the taps in reverse.
  Tensor filters_for(const Phases& ys, const Phases& xs) const {
    const int64_t filters = weight.size(0), channels = weight.size(3);
    const Tensor taps = empty({filters, ys.count, xs.count, ys.taps, xs.taps, channels});
    for (int64_t y = 0; y < ys.taps; ++y) {
      for (int64_t x = 0; x < xs.taps; ++x) {
        launch(CopyTask{taps.select(3, ys.taps - 1 - y).select(3, xs.taps - 1 - x),
                        weight.narrow(1, ys.first + y * stride[0], ys.count)
                            .narrow(2, xs.first + x * stride[1], xs.count)});
      }
    }
    return taps.view({filters * ys.count * xs.count, ys.taps, xs.taps, channels})
        .permute({0, 3, 1, 2});
  }

  // Copies one phase's results to their places, without those that the padding cuts off.
  void interleave(Tensor source, AxisPair phase, AxisPair start) const {
    Tensor target = out;
    for (int axis : {0, 1}) {
      const int64_t step = stride[axis], cut = ceil_div(padding[axis] - phase[axis], step);
      const int64_t first = cut * step + phase[axis] - padding[axis];
      const int64_t count = ceil_div(out.size(2 + axis) - first, step);
      if (count == 0) return;
      source = source.narrow(2 + axis, cut - start[axis], count);
      target = stepped(target, 2 + axis, first, count, step);
    }
    launch(CopyTask{target, source});
  }
};

// From torch's [channels, filters of a group, height, width].
Tensor with_channels_last(const Tensor& weight, int64_t groups) {
  const Dims& shape = weight.shape();
  const int64_t channels = shape[0] / groups;
  const Tensor grouped = weight.view({groups, channels, shape[1], shape[2], shape[3]});
  return as_contiguous(grouped.permute({0, 2, 3, 4, 1}))
      .view({groups * shape[1], shape[2], shape[3], channels});
}

template <int Axes>
Result transposed_convolution(const Call& call) {
  require(call.tensor(1).rank() == Axes + 2, "the weight has the wrong rank");
  const Tensor input = as_images(call.tensor(0), Axes), weight = as_images(call.tensor(1), Axes);
  const Tensor* bias = call.get_if<Tensor>(2);
  const AxisPair stride = axis_pair(call.get<Dims>(3), Axes, 1);
  const AxisPair padding = axis_pair(call.get<Dims>(4), Axes, 0);
  const AxisPair extra = axis_pair(call.get<Dims>(5), Axes, 0);
  const int64_t groups = call.integer(6);
  require_same_dtype({&input, &weight, bias});
  require_supported(axis_pair(call.get<Dims>(7), Axes, 1) == AxisPair{1, 1},
                    "the filter is dilated");
  require(groups > 0 && input.size(1) == weight.size(0) && input.size(1) % groups == 0 &&
              (!bias || bias->shape() == Dims{weight.size(1) * groups}),
          "the channels do not match");

  Dims shape{input.size(0), weight.size(1) * groups};
  for (int axis : {0, 1}) {
    const int64_t taps = weight.size(2 + axis);
    require_supported(taps >= stride[axis], "the stride is larger than the filter");
    shape.push_back((input.size(2 + axis) - 1) * stride[axis] + taps + extra[axis] -
                    2 * padding[axis]);
    require(extra[axis] < stride[axis] && shape.back() > 0, "the padding is too large");
  }
  const Dims strides = format_strides(shape, convolved_format(input, weight, Axes));
  const TransposedConvolution convolution{
      Tensor::empty(input.device(), shape, strides, input.dtype()),
      input,
      with_channels_last(weight, groups),
      bias,
      stride,
      padding,
      groups};
  for (const Phases& ys : convolution.phases_along(0)) {
    for (const Phases& xs : convolution.phases_along(1)) convolution.run(ys, xs);
  }
  return like_original(convolution.out, call.tensor(0), Axes);
}

}  // namespace

OpList transposed_convolution_ops() {
  constexpr const char* kSignature =
      "input: tensor, weight: tensor, bias: tensor|none = None, stride: ints = 1, "
      "padding: ints = 0, output_padding: ints = 0, groups: int = 1, dilation: ints = 1";
  return {
      {"conv_transpose1d", kFloats, kSignature, transposed_convolution<1>},
      {"conv_transpose2d", kFloats, kSignature, transposed_convolution<2>},
  };
}

}  // namespace rt::ops
