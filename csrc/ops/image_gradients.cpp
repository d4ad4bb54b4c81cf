// Pooling and convolution in training, along one to three axes. Inputs have a batch.
#include "common/image_gradient_tasks.h"
#include "ops/images.h"
#include "ops/op.h"
#include "ops/pooling.h"
#include "ops/primitives.h"

namespace rt::ops {
namespace {

int axes_of(const Tensor& input) {
  require_supported(input.device().memory() == MemoryKind::Host,
                    "the device has no kernel for this operation");
  require_supported(input.rank() >= 3 && input.rank() <= 5 && input.numel() > 0,
                    "the input is empty, or has the wrong rank");
  return input.rank() - 2;
}

Tensor as_volumes(Tensor images) {
  while (images.rank() < 5) images = images.unsqueeze(2);
  return images;
}

// These two take what as_images gives.
Tensor empty_images(const Tensor& like, const Dims& shape, MemoryFormat format, DType dtype) {
  return Tensor::empty(like.device(), shape, format_strides(shape, format), dtype);
}

Dims pooled_shape(const Tensor& images, const Windows& windows) {
  Dims shape = images.shape();
  for (int dim = 2; dim < images.rank(); ++dim)
    shape[dim] = windows[dim + 3 - images.rank()].size();
  return shape;
}

// A gradient, or the indices, laid out as the result of pooling.
Tensor like_result(const Tensor& tensor, const Pooled& input, const Dims& shape, DType dtype) {
  const Tensor images = as_images(tensor, input.axes);
  require(images.shape() == shape && shape.slice(0, 2) == input.images.shape().slice(0, 2) &&
              tensor.rank() == input.original.rank() && tensor.dtype() == dtype,
          "the gradient does not match the result");
  return as_volumes(as_contiguous(images, input.format));
}

Result maxima(const Pooled& input, const Windows& windows, AxisTriple dilation) {
  const Tensor& images = input.images;
  require_supported(images.numel() / images.size(0) / images.size(1) <= INT32_MAX,
                    "a channel has 2^31 elements or more");
  const Dims shape = pooled_shape(images, windows);
  const Tensor out = empty_images(images, shape, input.format, DType::Float32);
  const Tensor indices = empty_images(images, shape, input.format, DType::Int32);
  launch(PoolIndicesTask{as_volumes(out), as_volumes(indices),
                         as_volumes(as_contiguous(images, input.format)), windows, dilation});
  return std::vector{like_original(out, input.original, input.axes),
                     like_original(indices, input.original, input.axes)};
}

Result max_pool(const Call& call) {
  const Pooled input(call, axes_of(call.tensor(0)));
  const AxisTriple dilation = per_axis<3>(call.get<Dims>(4), input.axes, 1);
  return maxima(input, sliding_windows(call, input, dilation, call.flag(5)), dilation);
}

Result adaptive_max_pool(const Call& call) {
  Pooled input(call, axes_of(call.tensor(0)));
  if (input.axes == 3) input.format = MemoryFormat::Contiguous;
  return maxima(input, adaptive_windows(input, adaptive_counts(call, input)), {1, 1, 1});
}

Tensor unpool(const Pooled& input, const Tensor& grad, const Tensor* indices,
              const Windows& windows) {
  const Tensor& images = input.images;
  const Dims shape =
      indices ? as_images(*indices, input.axes).shape() : pooled_shape(images, windows);
  const Tensor places = indices ? like_result(*indices, input, shape, DType::Int32) : Tensor();
  const Tensor out = empty_images(images, images.shape(), input.format, DType::Float32);
  launch(PoolBackwardTask{as_volumes(out), like_result(grad, input, shape, DType::Float32),
                          indices ? &places : nullptr, windows});
  return like_original(out, input.original, input.axes);
}

Result max_pool_backward(const Call& call) {
  return unpool(Pooled(call, axes_of(call.tensor(0))), call.tensor(2), &call.tensor(1), {});
}

Result avg_pool_backward(const Call& call) {
  const Pooled input(call, axes_of(call.tensor(0)));
  return unpool(input, call.tensor(7), nullptr, averaging_windows(call, input));
}

Result adaptive_avg_pool_backward(const Call& call) {
  const Pooled input(call, axes_of(call.tensor(0)));
  return unpool(input, call.tensor(2), nullptr,
                adaptive_windows(input, adaptive_counts(call, input)));
}

// Those that are wanted of the gradients of the input and of the weight.
Result convolution_backward(const Call& call) {
  const int axes = axes_of(call.tensor(1));
  require(call.tensor(0).rank() == axes + 2 && call.tensor(2).rank() == axes + 2,
          "the ranks differ");
  const Tensor input = as_images(call.tensor(1), axes);
  const Tensor grad = as_volumes(as_images(call.tensor(0), axes));
  const Tensor weight = as_contiguous(call.tensor(2), suggested_format(call.tensor(2)));
  const Tensor volumes = as_volumes(input), filters = as_volumes(as_images(weight, axes));
  const AxisTriple stride = per_axis<3>(call.get<Dims>(3), axes, 1);
  const AxisTriple padding = per_axis<3>(call.get<Dims>(4), axes, 0);
  const AxisTriple dilation = per_axis<3>(call.get<Dims>(5), axes, 1);
  const int64_t groups = call.integer(6);
  require(groups > 0 && weight.size(0) % groups == 0 && input.size(1) == weight.size(1) * groups,
          "the channels do not match");
  Dims shape{input.size(0), weight.size(0)};
  for (int axis : {0, 1, 2}) {
    const int64_t reach = dilation[axis] * (filters.size(2 + axis) - 1);
    shape.push_back(ceil_div(volumes.size(2 + axis) + 2 * padding[axis] - reach, stride[axis]));
  }
  require(grad.shape() == shape, "the gradient does not match the result");

  std::vector<Tensor> results;
  Tensor grad_input, grad_weight;
  if (call.flag(7)) {
    const MemoryFormat format = axes == 3 ? suggested_format(input)
                                          : convolved_format(input, as_images(weight, axes), axes);
    const Tensor images = empty_images(input, input.shape(), format, DType::Float32);
    results.push_back(like_original(images, call.tensor(1), axes));
    grad_input = as_volumes(images);
  }
  if (call.flag(8)) {
    results.push_back(
        Tensor::empty(weight.device(), weight.shape(), weight.strides(), weight.dtype()));
    grad_weight = as_volumes(results.back());
  }
  require(!results.empty(), "no gradient is wanted");
  input.device().kernels().run(ConvolutionBackwardTask{
      call.flag(7) ? &grad_input : nullptr, call.flag(8) ? &grad_weight : nullptr, grad, volumes,
      filters, stride, padding, dilation, groups});
  return results;
}

}  // namespace

OpList image_gradient_ops() {
  constexpr DTypeSet kFloat32 = only(DType::Float32);
  // clang-format off
  return {
    {"max_pool_forward", kFloat32, "input: tensor, kernel_size: ints, stride: ints|none, padding: ints, dilation: ints, ceil_mode: bool", max_pool},
    {"adaptive_max_pool_forward", kFloat32, "input: tensor, output_size: int", adaptive_max_pool},
    {"adaptive_max_pool_forward", kFloat32, "input: tensor, output_size: ints|gaps", adaptive_max_pool},
    {"max_pool_backward", kFloat32 | only(DType::Int32), "input: tensor, indices: tensor, grad: tensor", max_pool_backward},
    {"avg_pool_backward", kFloat32, "input: tensor, kernel_size: ints, stride: ints|none, padding: ints, ceil_mode: bool, count_include_pad: bool, divisor_override: int|none, grad: tensor", avg_pool_backward},
    {"adaptive_avg_pool_backward", kFloat32, "input: tensor, output_size: int, grad: tensor", adaptive_avg_pool_backward},
    {"adaptive_avg_pool_backward", kFloat32, "input: tensor, output_size: ints|gaps, grad: tensor", adaptive_avg_pool_backward},
    {"convolution_backward", kFloat32, "grad: tensor, input: tensor, weight: tensor, stride: ints, padding: ints, dilation: ints, groups: int, needs_input: bool, needs_weight: bool", convolution_backward},
  };
  // clang-format on
}

}  // namespace rt::ops
