#include "ops/images.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

template <int Axes>
Result convolution(const Call& call) {
  require(call.tensor(1).rank() == Axes + 2, "the weight has the wrong rank");
  const Tensor input = as_images(call.tensor(0), Axes), weight = as_images(call.tensor(1), Axes);
  const Tensor* bias = call.get_if<Tensor>(2);
  const AxisPair stride = axis_pair(call.get<Dims>(3), Axes, 1);
  const AxisPair dilation = axis_pair(call.get<Dims>(5), Axes, 1);
  const int64_t groups = call.integer(6), filters = weight.size(0);
  require_same_dtype({&input, &weight, bias});
  require(groups > 0 && filters % groups == 0 && input.size(1) == weight.size(1) * groups &&
              (!bias || bias->shape() == Dims{filters}),
          "the channels do not match");

  const auto* mode = call.get_if<std::string_view>(4);
  const bool same = mode && *mode == "same";
  require(!mode || *mode == "valid" || (same && stride == AxisPair{1, 1}),
          "the padding is not valid");
  AxisPair padding = mode ? AxisPair{} : axis_pair(call.get<Dims>(4), Axes, 0);
  Dims shape{input.size(0), filters};
  for (int axis : {0, 1}) {
    const int64_t reach = dilation[axis] * (weight.size(2 + axis) - 1);
    const int64_t room = input.size(2 + axis) + (same ? reach : 2 * padding[axis]) - reach;
    require(room > 0, "the filter is larger than the input");
    if (same) padding[axis] = reach / 2;
    shape.push_back(ceil_div(room, stride[axis]));
  }

  const MemoryFormat format = convolved_format(input, weight, Axes);
  const Tensor out =
      Tensor::empty(input.device(), shape, format_strides(shape, format), input.dtype());
  launch(ConvolutionTask{out, input, as_contiguous(weight, suggested_format(weight)), bias, stride,
                         padding, dilation, groups});
  return like_original(out, call.tensor(0), Axes);
}

}  // namespace

OpList convolution_ops() {
  constexpr const char* kSignature =
      "input: tensor, weight: tensor, bias: tensor|none = None, stride: ints = 1, "
      "padding: ints|str = 0, dilation: ints = 1, groups: int = 1";
  return {
      {"conv1d", kFloats, kSignature, convolution<1>},
      {"conv2d", kFloats, kSignature, convolution<2>},
  };
}

}  // namespace rt::ops
