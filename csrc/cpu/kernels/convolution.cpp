// Chooses a convolution's algorithm, and gives it the layout that it wants.
#include "core/parallel.h"
#include "cpu/caches.h"
#include "cpu/convolution/channels_last.h"
#include "cpu/convolution/volumes.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

ConvolutionTask with_tensors(const ConvolutionTask& task, const Tensor& out, const Tensor& input) {
  return {out,         input,        task.weight,   task.bias,
          task.stride, task.padding, task.dilation, task.groups};
}

// A 1x1 filter that visits every position is a matrix product as it stands.
bool is_pointwise(const ConvolutionTask& task) {
  return task.groups == 1 && task.weight.size(2) * task.weight.size(3) == 1 &&
         task.stride == AxisPair{1, 1} &&
         task.input.shape().slice(2, 4) == task.out.shape().slice(2, 4);
}

// [batch, channels, positions]
std::optional<Tensor> try_as_positions(const Tensor& images) {
  return images.try_view({images.size(0), images.size(1), images.size(2) * images.size(3)});
}

// [the positions of all images, channels]
std::optional<Tensor> try_as_pixels(const Tensor& images) {
  return images.permute({0, 2, 3, 1}).try_view({images.numel() / images.size(1), images.size(1)});
}

bool run_as_matmul(const ConvolutionTask& task) {
  const std::optional<Tensor> input =
      is_pointwise(task) ? try_as_positions(task.input) : std::nullopt;
  if (!input) return false;
  const Tensor bias = task.bias ? task.bias->unsqueeze(1) : Tensor();
  launch(MatmulTask{*try_as_positions(task.out), task.weight.view(task.weight.shape().slice(0, 2)),
                    *input, task.bias ? &bias : nullptr});
  return true;
}

bool run_as_fused_matmul(const ConvolutionTask& task, Epilogue epilogue) {
  if (!is_pointwise(task)) return false;
  const std::optional<Tensor> out = try_as_pixels(task.out), input = try_as_pixels(task.input);
  const std::optional<Tensor> residual =
      epilogue.residual ? try_as_pixels(*epilogue.residual) : Tensor();
  if (!out || !input || !residual) return false;
  if (epilogue.residual) epilogue.residual = &*residual;
  const Tensor weight = task.weight.view(task.weight.shape().slice(0, 2));
  launch(FusedMatmulTask{*out, *input, weight.transpose(0, 1), epilogue});
  return true;
}

// Packing a patch pays only if enough filters use it. Going without costs a few percent of wasted
// columns, and gives a thread whole bands of rows, so between the two it needs large images.
bool is_better_direct(const ConvolutionTask& task) {
  const int64_t filters = task.out.size(1) / task.groups,
                depth = task.weight.numel() / task.out.size(1);
  const int64_t rows = task.out.size(0) * task.groups * task.out.size(2);
  return filters <= 8 || (filters <= 32 && filters % 4 == 0 && depth >= 128 &&
                          task.out.is_contiguous() && task.out.size(3) >= 32 &&
                          rows >= 16 * worker_count(task.out.numel() * depth, kMatmulGrain));
}

// A band of transposed planes is about four filters tall, and must stay in the cache.
template <class T>
bool suits_vectors_of_channels(const ConvolutionTask& task) {
  const int64_t line_bytes = (task.input.size(3) + 2 * task.padding[1]) * kVectorBytes;
  const int64_t filter_lines = (task.weight.size(2) - 1) * task.dilation[0] + 1;
  return task.groups >= Vec<T>::kLanes && 4 * filter_lines <= caches().l2_bytes / line_bytes;
}

// Images too small to fill a tile make one matmul between them, as small volumes do.
template <class T>
bool run_as_volumes(const ConvolutionTask& task, const T* bias, const Epilogue& epilogue) {
  constexpr int64_t kMostPositions = 32;
  const Dims& shape = task.out.shape();
  if (shape[0] == 1 || shape[2] * shape[3] > kMostPositions || task.groups > 1 ||
      is_better_direct(task) || has_work(epilogue)) {
    return false;
  }
  const bool in_place = task.out.is_contiguous();
  const Tensor out =
      in_place ? task.out : Tensor::empty(task.out.device(), shape, task.out.dtype());
  const auto with_depth = [](int64_t depth, AxisPair axes) {
    return AxisTriple{depth, axes[0], axes[1]};
  };
  convolve_volume_patches<T>(
      {out.unsqueeze(2), task.input.unsqueeze(2), task.weight.unsqueeze(2), nullptr,
       with_depth(1, task.stride), with_depth(0, task.padding), with_depth(1, task.dilation), 1},
      bias);
  if (!in_place) launch(CopyTask{task.out, out});
  return true;
}

template <class T>
void convolve(const ConvolutionTask& task, const Epilogue& epilogue) {
  const BiasArray<T> bias(task.bias);
  if constexpr (std::is_same_v<T, float>) {
    if (convolve_images_by_winograd(task, bias.data(), epilogue)) return;
  }
  if (run_as_volumes(task, bias.data(), epilogue)) return;
  const Tensor& input = task.input;
  const int64_t filters = task.out.size(1) / task.groups;
  const bool channels_last = !task.out.is_contiguous();

  const bool depthwise = filters == 1 && task.weight.size(1) == 1;
  if (depthwise && !channels_last && suits_vectors_of_channels<T>(task)) {
    return convolve_depthwise_planar(
        with_tensors(task, task.out, input.is_contiguous() ? input : contiguous_copy(input)),
        bias.data(), epilogue);
  }
  if (depthwise && channels_last) {
    const Dims strides = channels_last_strides(input.shape());
    const bool ready =
        input.dtype() == dtype_of<T> && strides_match(input.shape(), input.strides(), strides);
    return convolve_depthwise_channels_last(
        with_tensors(task, task.out, ready ? input : copy_of(input, strides, dtype_of<T>)),
        bias.data(), epilogue);
  }
  const Tensor planar = input.stride(3) == 1 ? input : contiguous_copy(input);
  if (!is_better_direct(task)) {
    convolve_as_matmul(with_tensors(task, task.out, planar), bias.data(), epilogue);
  } else if (channels_last) {
    const Tensor out = Tensor::empty(input.device(), task.out.shape(), task.out.dtype());
    convolve_directly(with_tensors(task, out, planar), bias.data(), epilogue);
    launch(CopyTask{task.out, out});
  } else {
    convolve_directly(with_tensors(task, task.out, planar), bias.data(), epilogue);
  }
}

}  // namespace

void VectorKernels::run(const ConvolutionTask& task) const {
  if (run_as_matmul(task) || convolve_channels_last(task, {})) return;
  with_float_type(task.out.dtype(), [&]<class T> { convolve<T>(task, {}); });
}

void VectorKernels::run(const FusedConvolutionTask& task) const {
  if (convolve_channels_last(task.convolution, task.epilogue)) return;
  Epilogue epilogue = task.epilogue;
  Tensor residual;
  if (epilogue.residual) {
    residual = *epilogue.residual;
    if (!try_as_positions(residual))
      residual = copy_of(residual, task.out.strides(), residual.dtype());
    epilogue.residual = &residual;
  }
  if (run_as_fused_matmul(task.convolution, epilogue)) return;
  ConvolutionTask convolution = task.convolution;
  convolution.bias = take_bias(epilogue);
  with_float_type(task.out.dtype(), [&]<class T> { convolve<T>(convolution, epilogue); });
}

}  // namespace rt::cpu::RT_ISA
