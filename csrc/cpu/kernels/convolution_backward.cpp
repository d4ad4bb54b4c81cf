// Chooses the ways to a convolution's gradients.
#include "core/parallel.h"
#include "cpu/convolution/gradients.h"
#include "cpu/convolution/volumes.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

Tensor flattenable(const Tensor& images) {
  return try_flattened(images) ? images : contiguous_copy(images);
}

// Along planes that fill its vectors, the usual matmul needs no transposing.
bool input_gradient_as_matmul(const ConvolutionBackwardTask& task) {
  const bool is_pointwise = task.groups == 1 && positions_in(task.weight) == 1 &&
                            task.stride == AxisTriple{1, 1, 1} && task.padding == AxisTriple{};
  if (!is_pointwise || !task.grad_input->is_contiguous() || positions_in(task.grad) < 128)
    return false;
  launch(MatmulTask{*try_flattened(*task.grad_input),
                    task.weight.view(task.weight.shape().slice(0, 2)).transpose(0, 1),
                    *try_flattened(task.grad), nullptr});
  return true;
}

// With a stride of one it is a convolution by the mirrored filters, channels exchanged.
bool input_gradient_by_winograd(const ConvolutionBackwardTask& task) {
  constexpr int64_t kTaps = 9, kFewestPositions = 512;  // Fewer do not pay for the mirroring.
  constexpr AxisTriple kOnes{1, 1, 1};
  const int64_t filters = task.weight.size(0), channels = task.weight.size(1);
  const bool suits = task.groups == 1 && extents_of(task.weight) == AxisTriple{1, 3, 3} &&
                     task.stride == kOnes && task.dilation == kOnes && task.padding[0] == 0 &&
                     std::max(task.padding[1], task.padding[2]) <= 2 &&
                     filters % kPackedCols == 0 && channels % kPackedCols == 0 &&
                     task.input.size(2) == 1;
  if (!suits || task.input.numel() / channels < kFewestPositions) return false;
  const Dims shape{channels, filters, 3, 3};
  const Tensor mirrored =
      Tensor::empty(task.weight.device(), shape, channels_last_strides(shape), DType::Float32);
  const Tensor by_channel = try_flattened(task.weight)->transpose(0, 1);
  parallel_for(channels, ceil_div(kElementGrain, filters * kTaps), [&](int64_t begin, int64_t end) {
    for (int64_t c = begin; c < end; ++c) {
      copy_tile(Tile::of(mirrored, ((c + 1) * kTaps - 1) * filters, -filters, 1),
                pixels_of(by_channel, c), kTaps, filters);
    }
  });
  return convolve_images_by_winograd({task.grad_input->select(2, 0),
                                      task.grad.select(2, 0),
                                      mirrored,
                                      nullptr,
                                      {1, 1},
                                      {2 - task.padding[1], 2 - task.padding[2]},
                                      {1, 1},
                                      1},
                                     nullptr, {});
}

}  // namespace

// The copy is channels-last, with an odd number of cache lines from one wide pixel to the next.
Tensor with_margins(const Tensor& images, const AxisTriple& before, const AxisTriple& after) {
  if (before == AxisTriple{} && after == before) return images;
  Dims shape = images.shape();
  double growth = 1;
  for (int axis : {0, 1, 2}) {
    shape[2 + axis] += before[axis] + after[axis];
    growth *= 1.0 * shape[2 + axis] / images.size(2 + axis);
  }
  require_worthwhile(growth <= 4 + 128.0 / positions_in(images),
                     "the padding is far larger than the image");
  const int64_t channels = shape[1], pitch = channels % 64 == 0 ? channels + 16 : channels;
  const int64_t depth = shape[2], height = shape[3], width = images.size(4),
                line = shape[4] * pitch;
  const Tensor copy =
      Tensor::empty(images.device(), shape, {depth * height * line, 1, height * line, line, pitch},
                    DType::Float32);
  parallel_for(
      shape[0] * depth * height, ceil_div(kElementGrain, line), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          float* const target = copy.data<float>() + i * line;
          const int64_t y = i % height - before[1], z = i / height % depth - before[0];
          const bool inside = y >= 0 && y < images.size(3) && z >= 0 && z < images.size(2);
          std::fill_n(target, inside ? before[2] * pitch : line, 0);
          if (!inside) continue;
          const int64_t offset =
              i / height / depth * images.stride(0) + z * images.stride(2) + y * images.stride(3);
          copy_tile(Tile::of(target + before[2] * pitch, pitch),
                    Tile::of(images, offset, images.stride(4), images.stride(1)), width, channels);
          std::fill_n(target + line - after[2] * pitch, after[2] * pitch, 0);
        }
      });
  return copy;
}

void VectorKernels::run(const ConvolutionBackwardTask& given) const {
  const Tensor grad = flattenable(given.grad), input = flattenable(given.input);
  const ConvolutionBackwardTask task{
      given.grad_input, given.grad_weight, grad,           input,       given.weight,
      given.stride,     given.padding,     given.dilation, given.groups};
  if (task.groups > 1 && task.weight.size(0) == task.groups && task.weight.size(1) == 1)
    return depthwise_gradients(task);
  if (task.grad_weight) weight_gradient(task);
  if (task.grad_input && !input_gradient_as_matmul(task) && !input_gradient_by_winograd(task))
    input_gradient(task);
}

}  // namespace rt::cpu::RT_ISA
