// Gives matmuls and convolutions with packed weights the layouts that their engines want.
#include "core/parallel.h"
#include "cpu/convolution/algorithms.h"
#include "cpu/gemm/packed_gemm.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

Tensor with_contiguous_rows(const Tensor& matrix) {
  return matrix.stride(1) == 1 ? matrix : contiguous_copy(matrix);
}

bool is_channels_last(const Tensor& images) {
  return strides_match(images.shape(), images.strides(), channels_last_strides(images.shape()));
}

Tensor as_channels_last(const Tensor& images) {
  if (is_channels_last(images)) return images;
  return copy_of(images, channels_last_strides(images.shape()), images.dtype());
}

// A channels-last copy with zeros around it, so that patches have no bounds to check.
Tensor padded_copy(const Tensor& input, AxisPair padding) {
  const int64_t channels = input.size(1), height = input.size(2), width = input.size(3);
  const Dims shape{input.size(0), channels, height + 2 * padding[0], width + 2 * padding[1]};
  const Tensor copy =
      Tensor::empty(input.device(), shape, channels_last_strides(shape), DType::Float32);
  const int64_t length = shape[3] * channels, margin = padding[1] * channels;
  parallel_for(
      shape[0] * shape[2], ceil_div(kElementGrain, length), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          float* const line = copy.data<float>() + i * length;
          const int64_t y = i % shape[2] - padding[0];
          const bool inside = y >= 0 && y < height;
          std::fill_n(line, inside ? margin : length, 0);
          if (!inside) continue;
          const int64_t offset = i / shape[2] * input.stride(0) + y * input.stride(2);
          copy_tile(Tile::of(line + margin, channels),
                    Tile::of(input, offset, input.stride(3), input.stride(1)), width, channels);
          std::fill_n(line + length - margin, margin, 0);
        }
      });
  return copy;
}

void convolve_patches(const PackedConvolutionTask& task, const float* bias) {
  const bool ready = task.padding == AxisPair{} && is_channels_last(task.input);
  const Tensor input = ready ? task.input : padded_copy(task.input, task.padding);
  const Tensor &out = task.out, &packed = task.packed, *residual = task.epilogue.residual;
  const int64_t groups = packed.size(0), channels = packed.size(4), filters = out.size(1);
  const int64_t pixel = input.size(1), line = input.size(3) * pixel;
  // The taps of a filter's row are one segment if nothing lies between them.
  const int64_t joined = groups == 1 && task.dilation[1] == 1 ? packed.size(3) : 1;
  std::vector<int64_t> segments;
  for (int64_t y = 0; y < packed.size(2); ++y) {
    for (int64_t x = 0; x < packed.size(3); x += joined) {
      segments.push_back(y * task.dilation[0] * line + x * task.dilation[1] * pixel);
    }
  }
  const PackedGemm gemm{.batches = groups,
                        .rows = out.numel() / filters,
                        .cols = filters / groups,
                        .a = input.data<float>(),
                        .grid = {task.stride[1] * pixel, out.size(3), task.stride[0] * line,
                                 out.size(2), input.size(2) * line},
                        .segments = segments,
                        .segment_length = joined * channels,
                        .a_batch_stride = channels,
                        .b = packed.data<float>(),
                        .out = out.data<float>(),
                        .out_stride = filters,
                        .out_batch_stride = filters / groups,
                        .bias = bias,
                        .residual = residual ? residual->data<float>() : nullptr,
                        .residual_stride = filters,
                        .activation = task.epilogue.activation};
  gemm.run(gemm.workers());
}

}  // namespace

void VectorKernels::run(const PackedMatmulTask& task) const {
  const Epilogue& epilogue = task.epilogue;
  const bool in_place = task.out.stride(1) == 1;
  const Tensor out =
      in_place ? task.out : Tensor::empty(task.out.device(), task.out.shape(), DType::Float32);
  const Tensor a = with_contiguous_rows(task.a);
  const Tensor residual = epilogue.residual ? with_contiguous_rows(*epilogue.residual) : Tensor();
  const BiasArray<float> bias(epilogue.bias);
  const PackedGemm gemm{.rows = out.size(0),
                        .cols = out.size(1),
                        .a = a.data<float>(),
                        .grid = {a.stride(0)},
                        .segments = kOneSegment,
                        .segment_length = a.size(1),
                        .b = task.packed.data<float>(),
                        .out = out.data<float>(),
                        .out_stride = out.stride(0),
                        .bias = bias.data(),
                        .residual = epilogue.residual ? residual.data<float>() : nullptr,
                        .residual_stride = epilogue.residual ? residual.stride(0) : 0,
                        .activation = epilogue.activation};
  gemm.run(gemm.workers());
  if (!in_place) launch(CopyTask{task.out, out});
}

void VectorKernels::run(const PackedConvolutionTask& task) const {
  const bool in_place = is_channels_last(task.out), winograd = task.packed.rank() == 4;
  const Dims& shape = task.out.shape();
  const Tensor out = in_place ? task.out
                              : Tensor::empty(task.out.device(), shape,
                                              channels_last_strides(shape), DType::Float32);
  const Tensor input = winograd ? as_channels_last(task.input) : task.input;
  Epilogue epilogue = task.epilogue;
  const Tensor residual = epilogue.residual ? as_channels_last(*epilogue.residual) : Tensor();
  if (epilogue.residual) epilogue.residual = &residual;
  const BiasArray<float> bias(epilogue.bias);
  (winograd ? convolve_by_winograd : convolve_patches)(
      {out, input, task.packed, task.stride, task.padding, task.dilation, epilogue}, bias.data());
  if (!in_place) launch(CopyTask{task.out, out});
}

}  // namespace rt::cpu::RT_ISA
