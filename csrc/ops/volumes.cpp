// Convolution of [batch, channels, depth, height, width] tensors.
#include "ops/volumes.h"

#include "common/image_tasks.h"
#include "core/parallel.h"
#include "ops/epilogue.h"
#include "ops/images.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace rt::ops {
namespace {

struct Geometry {
  // The call's stride is argument `first`, and the padding, the dilation and the groups follow.
  Geometry(const Call& call, int first, const Tensor& input, const Tensor& weight)
      : stride(per_axis<3>(call.get<Dims>(first), 3, 1)),
        dilation(per_axis<3>(call.get<Dims>(first + 2), 3, 1)),
        groups(call.integer(first + 3)) {
    require(weight.rank() == 5, "the weight has the wrong rank");
    require_supported(weight.numel() > 0, "the weight is empty");
    require(groups > 0 && weight.size(0) % groups == 0 && input.size(1) == weight.size(1) * groups,
            "the channels do not match");
    const auto* mode = call.get_if<std::string_view>(first + 1);
    const bool same = mode && *mode == "same";
    require(!mode || *mode == "valid" || (same && stride == AxisTriple{1, 1, 1}),
            "the padding is not valid");
    if (!mode) padding = per_axis<3>(call.get<Dims>(first + 1), 3, 0);
    shape = {input.size(0), weight.size(0)};
    for (int axis : {0, 1, 2}) {
      const int64_t reach = dilation[axis] * (weight.size(2 + axis) - 1);
      const int64_t room = input.size(2 + axis) + (same ? reach : 2 * padding[axis]) - reach;
      require(room > 0, "the filter is larger than the input");
      if (same) padding[axis] = reach / 2;
      if (same) extra[axis] = reach % 2;
      shape.push_back(ceil_div(room, stride[axis]));
    }
  }

  AxisTriple stride, padding = {}, dilation;
  AxisTriple extra = {};  // What torch pads in a step of its own, before it convolves.
  int64_t groups;
  Dims shape;
};

// Only oneDNN keeps volumes channels-last, and torch leaves it out for small ones.
MemoryFormat volume_format(const Tensor& input, const Tensor& weight, const Geometry& geometry) {
  using enum MemoryFormat;
  const bool is_planar =
      suggested_format(input) == Contiguous && suggested_format(weight) == Contiguous;
  if (is_planar || input.dtype() == DType::Float64) return Contiguous;
  require_supported(input.dtype() == DType::Float32,
                    "the result's layout depends on the processor's half-precision instructions");
  constexpr AxisTriple kOnes{1, 1, 1};
  const int64_t height = weight.size(3), width = weight.size(4), volumes = input.size(0);
  const int64_t lines = volumes * input.size(1) * (input.size(2) + geometry.extra[0]) *
                        (input.size(3) + geometry.extra[1]);
  const bool is_more_than_matmul = geometry.stride != kOnes || geometry.dilation != kOnes ||
                                   volumes >= 16 || height * width > 1 || worker_count(2, 1) > 1;
  const bool is_large =
      geometry.groups > 1 || (height > 3 && width > 3) || volumes > 1 || lines > 20480;
  return is_more_than_matmul && is_large ? ChannelsLast3d : Contiguous;
}

void convolve(const Tensor& out, const Tensor& input, const Tensor& weight, const Tensor* bias,
              const Geometry& geometry, const Epilogue& epilogue = {}) {
  launch(VolumeConvolutionTask{out, input, as_contiguous(weight, suggested_format(weight)), bias,
                               geometry.stride, geometry.padding, geometry.dilation,
                               geometry.groups, epilogue});
}

Result conv3d(const Call& call) {
  const Tensor input = as_images(call.tensor(0), 3), &weight = call.tensor(1);
  const Tensor* bias = call.get_if<Tensor>(2);
  require_same_dtype({&input, &weight, bias});
  const Geometry geometry(call, 3, input, weight);
  require(!bias || bias->shape() == Dims{weight.size(0)}, "the channels do not match");
  const Dims strides = format_strides(geometry.shape, volume_format(input, weight, geometry));
  const Tensor out = Tensor::empty(input.device(), geometry.shape, strides, input.dtype());
  convolve(out, input, weight, bias, geometry);
  return like_original(out, call.tensor(0), 3);
}

// Where the filters tile the result, each input position makes one tile: that is a matmul.
Result conv_transpose3d(const Call& call) {
  const Tensor input = as_images(call.tensor(0), 3), &weight = call.tensor(1);
  const Tensor* bias = call.get_if<Tensor>(2);
  require_same_dtype({&input, &weight, bias});
  require(weight.rank() == 5 && weight.size(0) == input.size(1), "the channels do not match");
  const auto given = [&](int index, int least) {
    return per_axis<3>(call.get<Dims>(index), 3, least);
  };
  const AxisTriple taps{weight.size(2), weight.size(3), weight.size(4)};
  require_supported(given(3, 1) == taps && given(4, 0) == AxisTriple{} &&
                        given(5, 0) == AxisTriple{} && call.integer(6) == 1 &&
                        given(7, 1) == AxisTriple{1, 1, 1} && weight.numel() > 0,
                    "the filters do not tile the result");
  require_supported(suggested_format(input) == MemoryFormat::Contiguous &&
                        suggested_format(weight) == MemoryFormat::Contiguous,
                    "an operand is channels-last");
  const int64_t filters = weight.size(1), rows = weight.numel() / weight.size(0);
  require(!bias || bias->shape() == Dims{filters}, "the channels do not match");

  const auto empty = [&](const Dims& shape) {
    return Tensor::empty(input.device(), shape, input.dtype());
  };
  const Dims& in = input.shape();
  const Tensor tiles = empty({in[0], rows, in.slice(2, 5).product()}), biases = empty({rows, 1});
  if (bias) launch(CopyTask{biases.view({filters, rows / filters}), bias->unsqueeze(1)});
  launch(MatmulTask{tiles, reshape(weight, {in[1], rows}).transpose(0, 1),
                    reshape(input, {in[0], in[1], tiles.size(2)}), bias ? &biases : nullptr});
  const Tensor out = empty({in[0], filters, in[2] * taps[0], in[3] * taps[1], in[4] * taps[2]});
  const Tensor spread =
      tiles.view({in[0] * filters, taps[0], taps[1], taps[2], in[2], in[3], in[4]})
          .permute({0, 4, 1, 5, 2, 6, 3});
  // All at once, the copy's innermost loop would be a few taps long.
  for (int64_t x = 0; x < taps[2]; ++x)
    launch(CopyTask{out.view(spread.shape()).select(-1, x), spread.select(-1, x)});
  return like_original(out, call.tensor(0), 3);
}

}  // namespace

Result fused_conv3d(const Call& call) {
  const Tensor &input = call.tensor(0), &weight = call.tensor(1);
  require(input.rank() == 5 && input.numel() > 0, "the input is empty, or has the wrong rank");
  require_same_dtype({&input, &weight});
  const Geometry geometry(call, 6, input, weight);
  const MemoryFormat format = suggested_format(input);
  const Tensor out = Tensor::empty(input.device(), geometry.shape,
                                   format_strides(geometry.shape, format), input.dtype());
  EpilogueArguments arguments(call, 2, 3, 4, 5, 10);
  Epilogue epilogue = arguments.over(geometry.shape, geometry.shape);
  const Tensor residual = epilogue.residual ? as_contiguous(*epilogue.residual, format) : Tensor();
  if (epilogue.residual) epilogue.residual = &residual;
  convolve(out, input, weight, nullptr, geometry, epilogue);
  return out;
}

OpList volume_ops() {
  return {
      {"conv3d", kFloats,
       "input: tensor, weight: tensor, bias: tensor|none = None, stride: ints = 1, "
       "padding: ints|str = 0, dilation: ints = 1, groups: int = 1",
       conv3d},
      {"conv_transpose3d", kFloats,
       "input: tensor, weight: tensor, bias: tensor|none = None, stride: ints = 1, "
       "padding: ints = 0, output_padding: ints = 0, groups: int = 1, dilation: ints = 1",
       conv_transpose3d},
  };
}

}  // namespace rt::ops
