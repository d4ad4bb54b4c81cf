// For frozen graphs: weights that are rearranged once, and the operations that take them.
#include "common/winograd.h"
#include "ops/epilogue.h"
#include "ops/images.h"
#include "ops/primitives.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

// [matrices, n, k...] to [matrices, panels, k..., kPackedCols].
Tensor pack_matrices(const Tensor& weights) {
  const int64_t cols = weights.size(1), whole = cols / kPackedCols, rest = cols % kPackedCols;
  Dims shape = weights.shape(), split = shape, columns_last{0, 1};
  shape[1] = ceil_div(cols, kPackedCols);
  shape.push_back(kPackedCols);
  const Tensor packed = Tensor::empty(weights.device(), shape, DType::Float32);
  for (int dim = 3; dim <= weights.rank(); ++dim) columns_last.push_back(dim);
  columns_last.push_back(2);

  split.insert(2, 0);
  const auto copy_panels = [&](int64_t first, int64_t panels, int64_t width) {
    split[1] = panels, split[2] = width;
    const Tensor source = weights.narrow(1, first * kPackedCols, panels * width).view(split);
    launch(CopyTask{packed.narrow(1, first, panels).narrow(-1, 0, width),
                    source.permute(columns_last)});
  };
  if (whole > 0) copy_panels(0, whole, kPackedCols);
  if (rest > 0) {
    launch(CopyTask{packed.select(1, whole), 0.0});
    copy_panels(whole, 1, rest);
  }
  return packed;
}

Result pack_linear(const Call& call) {
  const Tensor& weight = call.tensor(0);
  require(weight.rank() == 2 && weight.numel() > 0, "the weight is not a matrix, or is empty");
  return pack_matrices(weight.unsqueeze(0)).select(0, 0);
}

void check_packed(const Tensor& packed, int64_t panels, int64_t cols) {
  require(packed.is_contiguous() && packed.numel() > 0 && packed.size(-1) == kPackedCols &&
              cols <= panels * kPackedCols && cols > (panels - 1) * kPackedCols,
          "the weight was not packed for this many channels");
}

Result packed_linear(const Call& call) {
  const Tensor& packed = call.tensor(1);
  require(packed.rank() == 3, "the weight is not a packed matrix");
  check_packed(packed, packed.size(0), call.integer(2));
  return linear_with(call, call.integer(2), packed.size(1), {call, 3, -1, 4, 5}, 4,
                     [&](const Tensor& out, const Tensor& a, const Epilogue& epilogue) {
                       launch(PackedMatmulTask{out, a, packed, epilogue});
                     });
}

// The side of Winograd's squares that is cheapest for this output, or 1 for the direct way.
int cheapest_square(const Dims& out, int64_t channels) {
  // Reading a weight from memory takes as long as about 16 multiply-adds, and transforming a value
  // about 12. So small images, whose weights are used only a few times, get small squares.
  constexpr double kReadCost = 16, kTransformCost = 12;
  const auto cost = [&](int side) {
    const double squares = 1.0 * out[0] * ceil_div(out[2], side) * ceil_div(out[3], side);
    const double transforms = side == 1 ? 0 : kTransformCost * (1.0 / channels + 1.0 / out[1]);
    return (side + 2) * (side + 2) * (std::max(squares, kReadCost) + squares * transforms);
  };
  return std::min({1, 2, 4}, [&](int a, int b) { return cost(a) < cost(b); });
}

// Each point of the transformed filters is a sum over the nine taps: one matmul for them all.
template <int Outputs>
Tensor transform_filters(const Tensor& weight) {
  constexpr int kSide = Outputs + 2, kPoints = kSide * kSide;
  float values[kPoints][9];
  for (int point = 0; point < kPoints; ++point) {
    for (int tap = 0; tap < 9; ++tap) {
      values[point][tap] = winograd_tap_factor<Outputs>(point / kSide, tap / 3) *
                           winograd_tap_factor<Outputs>(point % kSide, tap % 3);
    }
  }
  Device& device = weight.device();
  const Tensor factors = Tensor::empty(device, {kPoints, 9}, DType::Float32);
  device.copy_from_host(factors.bytes(), values, sizeof(values));
  const Tensor taps =
      pack_matrices(reshape(weight, {weight.size(0), weight.size(1), 9}).permute({2, 0, 1}));
  Dims shape = taps.shape();
  shape[0] = kPoints + 9;
  const Tensor packed = Tensor::empty(device, shape, DType::Float32);
  const int64_t count = taps.numel() / 9;
  launch(MatmulTask{packed.narrow(0, 0, kPoints).view({kPoints, count}), factors,
                    taps.view({9, count}), nullptr});
  const Tensor by_panel = taps.transpose(0, 1);
  launch(CopyTask{packed.narrow(0, kPoints, 9).view(by_panel.shape()), by_panel});
  return packed;
}

bool can_be_transformed(const Tensor& weight) {
  return all_true(
      apply(ElementwiseOp::lt, {apply(ElementwiseOp::abs, {weight}), kLargestWinogradTap}));
}

Result pack_conv2d(const Call& call) {
  const Tensor& weight = call.tensor(0);
  const Dims& out = call.get<Dims>(1);
  const int64_t groups = call.integer(4);
  require(weight.rank() == 4 && weight.numel() > 0, "the weight is empty, or has the wrong rank");
  const int64_t filters = weight.size(0), channels = weight.size(1);
  require(groups > 0 && filters % groups == 0 && out.size() == 4 && out[1] == filters,
          "the channels do not match");
  constexpr AxisPair kOnes{1, 1};
  if (weight.size(2) == 3 && weight.size(3) == 3 && groups == 1 &&
      axis_pair(call.get<Dims>(2), 2, 1) == kOnes && axis_pair(call.get<Dims>(3), 2, 1) == kOnes &&
      filters % kPackedCols == 0 && channels % kPackedCols == 0) {
    const int side = cheapest_square(out, channels);
    if (side > 1 && can_be_transformed(weight)) {
      return side == 2 ? transform_filters<2>(weight) : transform_filters<4>(weight);
    }
  }
  const Dims grouped{groups, filters / groups, channels, weight.size(2), weight.size(3)};
  return pack_matrices(weight.view(grouped).permute({0, 1, 3, 4, 2}));
}

Result packed_conv2d(const Call& call) {
  const Tensor &input = call.tensor(0), &packed = call.tensor(1);
  require_supported(input.rank() == 4 && input.numel() > 0,
                    "the input is empty, or has the wrong rank");
  const bool winograd = packed.rank() == 4;
  require(packed.numel() > 0 && (winograd ? packed.size(0) == 16 + 9 || packed.size(0) == 36 + 9
                                          : packed.rank() == 6),
          "the weight is not a packed convolution's");
  const int64_t filters = call.integer(2), groups = winograd ? 1 : packed.size(0);
  check_packed(packed, packed.size(1), filters / groups);
  require(filters % groups == 0 && input.size(1) == packed.size(-2) * groups,
          "the channels do not match");
  const AxisPair stride = axis_pair(call.get<Dims>(6), 2, 1);
  const AxisPair padding = axis_pair(call.get<Dims>(7), 2, 0);
  const AxisPair dilation = axis_pair(call.get<Dims>(8), 2, 1);
  require(!winograd || (stride == AxisPair{1, 1} && dilation == stride &&
                        filters % kPackedCols == 0 && input.size(1) % kPackedCols == 0),
          "the weight was packed for another convolution");
  const AxisPair taps = winograd ? AxisPair{3, 3} : AxisPair{packed.size(2), packed.size(3)};
  const Dims shape = convolved_shape(input, filters, taps, stride, padding, dilation);

  const Tensor out = graph_output(call, shape, format_strides(shape, MemoryFormat::ChannelsLast),
                                  DType::Float32, 4);
  EpilogueArguments epilogue(call, 3, -1, 4, 5);
  launch(PackedConvolutionTask{out, input, packed, stride, padding, dilation,
                               epilogue.over(shape, shape)});
  return out;
}

}  // namespace

OpList packed_ops() {
  constexpr DTypeSet kFloat32 = only(DType::Float32);
  // clang-format off
  return {
    {"pack_linear", kFloat32, "weight: tensor", pack_linear},
    {"packed_linear", kFloat32, "input: tensor, packed: tensor, features: int, bias: tensor|none = None, residual: tensor|none = None, activation: str|none = None", packed_linear},
    {"pack_conv2d", kFloat32, "weight: tensor, output_shape: ints, stride: ints = 1, dilation: ints = 1, groups: int = 1", pack_conv2d},
    {"packed_conv2d", kFloat32, "input: tensor, packed: tensor, filters: int, bias: tensor|none = None, residual: tensor|none = None, activation: str|none = None, stride: ints = 1, padding: ints = 0, dilation: ints = 1", packed_conv2d},
  };
  // clang-format on
}

}  // namespace rt::ops
