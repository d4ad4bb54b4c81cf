// The patches of the images are read in place, as the rows of a matmul with packed filters.
#include "cpu/convolution/channels_last.h"

#include "core/parallel.h"
#include "cpu/blocking.h"
#include "cpu/caches.h"
#include "cpu/convolution/filters.h"
#include "cpu/convolution/winograd.h"
#include "cpu/gemm/packed_gemm.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

// A channels-last copy with zeros around it, so that patches have no bounds to check.
Tensor padded_copy(const Tensor& input, AxisPair padding, const Dims& shape) {
  const int64_t channels = input.size(1), height = input.size(2), width = input.size(3);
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
          std::fill(line + margin + width * channels, line + length, 0);
        }
      });
  return copy;
}

// Calls `run` with the convolution as a matmul that still lacks its B.
template <class Run>
void as_gemm(const PackedConvolutionTask& task, AxisPair taps, int64_t groups, const float* bias,
             Run run) {
  Dims padded = task.input.shape();
  for (int axis : {0, 1}) {
    // The padding that follows the input is whatever the last output reads.
    const int64_t last =
        (task.out.size(2 + axis) - 1) * task.stride[axis] + (taps[axis] - 1) * task.dilation[axis];
    padded[2 + axis] = std::max(padded[2 + axis] + task.padding[axis], last + 1);
  }
  const bool ready = padded == task.input.shape() && is_channels_last(task.input);
  const Tensor input = ready ? task.input : padded_copy(task.input, task.padding, padded);
  const Tensor &out = task.out, *residual = task.epilogue.residual;
  const int64_t pixel = input.size(1), line = input.size(3) * pixel;
  const int64_t channels = pixel / groups, filters = out.size(1);
  // The taps of a filter's row are one segment if nothing lies between them.
  const int64_t joined = groups == 1 && task.dilation[1] == 1 ? taps[1] : 1;
  std::vector<int64_t> segments;
  for (int64_t y = 0; y < taps[0]; ++y) {
    for (int64_t x = 0; x < taps[1]; x += joined) {
      segments.push_back(y * task.dilation[0] * line + x * task.dilation[1] * pixel);
    }
  }
  run(PackedGemm{.batches = groups,
                 .rows = out.numel() / filters,
                 .cols = filters / groups,
                 .a = input.data<float>(),
                 .grid = {task.stride[1] * pixel, out.size(3), task.stride[0] * line, out.size(2),
                          input.size(2) * line},
                 .segments = segments,
                 .segment_length = joined * channels,
                 .a_batch_stride = channels,
                 .b = nullptr,
                 .out = out.data<float>(),
                 .out_stride = filters,
                 .out_batch_stride = filters / groups,
                 .bias = bias,
                 .residual = residual ? residual->data<float>() : nullptr,
                 .residual_stride = filters,
                 .activation = task.epilogue.activation});
}

// For few rows, each thread packs a block of filters into its own cache, and fetches the next
// block while it multiplies. Many rows make up for packing all filters first.
void pack_and_multiply(PackedGemm gemm, const Tensor& weight, const float* scale) {
  constexpr int64_t kStep = std::max(kPanelCols<float>, kPackedCols), kBlocksPerWorker = 4;
  constexpr int64_t kManyRows = 512;
  const FilterPacker packer(weight, scale);
  const int workers = gemm.workers();
  if (gemm.batches > 1 || gemm.rows >= kManyRows || gemm.cols < workers * kStep) {
    const Tensor packed = packer.packed(gemm.batches);
    gemm.b = packed.data<float>();
    return gemm.run(workers);
  }
  const int64_t depth = packer.depth();
  const int64_t fitting = caches().l2_bytes / 4 / (depth * sizeof(float));
  const int64_t cols =
      even_piece(gemm.cols, std::min(fitting, gemm.cols / (kBlocksPerWorker * workers)), kStep);
  parallel_tasks(ceil_div(gemm.cols, cols), workers, [&](auto next) {
    const Scratch<float> panels(cols * depth);
    while (const auto task = next()) {
      const int64_t first = *task * cols;
      PackedGemm block = gemm;
      block.cols = std::min(cols, gemm.cols - first);
      block.b = panels.data();
      block.out += first;
      if (block.bias) block.bias += first;
      if (block.residual) block.residual += first;
      if (first + cols < gemm.cols) block.upcoming = weight.data<float>() + (first + cols) * depth;
      packer.pack(panels.data(), first, block.cols);
      block.run(1);
    }
  });
}

// Multiplied into a bias or a filter, it must not overflow where their sum would not.
bool can_be_folded(std::span<const float> scale) {
  constexpr float kLargest = 1 << 15;
  return std::ranges::count_if(scale, [](float x) { return !(std::fabs(x) < kLargest); }) == 0;
}

bool suits_patches(const ConvolutionTask& task) {
  // Fewer filters to a group leave most of a tile idle, and fewer positions do not pay for packing.
  constexpr int64_t kFewestFilters = 16, kFewestPositions = kVectorBytes == 64 ? 32 : 64;
  return is_channels_last(task.out) && task.out.size(1) / task.groups >= kFewestFilters &&
         task.out.numel() / task.out.size(1) >= kFewestPositions &&
         // The padded copy must not dwarf the images.
         task.padding[0] <= task.input.size(2) + task.weight.size(2) &&
         task.padding[1] <= task.input.size(3) + task.weight.size(3);
}

}  // namespace

bool is_channels_last(const Tensor& images) {
  return strides_match(images.shape(), images.strides(), channels_last_strides(images.shape()));
}

Tensor as_channels_last(const Tensor& images) {
  if (is_channels_last(images)) return images;
  return copy_of(images, channels_last_strides(images.shape()), images.dtype());
}

void convolve_packed_patches(const PackedConvolutionTask& task, const float* bias) {
  const Tensor& packed = task.packed;
  as_gemm(task, {packed.size(2), packed.size(3)}, packed.size(0), bias, [&](PackedGemm gemm) {
    gemm.b = packed.data<float>();
    gemm.run(gemm.workers());
  });
}

bool convolve_channels_last(const ConvolutionTask& task, const Epilogue& epilogue) {
  for (const Tensor* tensor : {&task.out, &task.input, &task.weight, epilogue.residual}) {
    if (tensor && tensor->dtype() != DType::Float32) return false;
  }
  const Method method = cheapest_method(task);
  if (method == Method::Direct && !suits_patches(task)) return false;
  const size_t filters = task.out.size(1);
  const BiasArray<float> scale(epilogue.scale), inner_bias(epilogue.inner_bias);
  if (epilogue.scale && !can_be_folded({scale.data(), filters})) return false;
  const BiasArray<float> outer_bias(task.bias ? task.bias : epilogue.bias);
  const float* bias = outer_bias.data();
  const Scratch<float> both(epilogue.inner_bias ? filters : 0);
  if (epilogue.inner_bias) {
    for (size_t i = 0; i < filters; ++i)
      both[i] = inner_bias.data()[i] * scale.data()[i] + (bias ? bias[i] : 0);
    bias = both.data();
  }

  const bool in_place = is_channels_last(task.out);
  const Dims& shape = task.out.shape();
  const Tensor out = in_place ? task.out
                              : Tensor::empty(task.out.device(), shape,
                                              channels_last_strides(shape), DType::Float32);
  const Tensor residual = epilogue.residual ? as_channels_last(*epilogue.residual) : Tensor();
  const Epilogue rest{nullptr, nullptr, epilogue.residual ? &residual : nullptr,
                      epilogue.activation};
  const PackedConvolutionTask unpacked{out,          task.input,    task.weight, task.stride,
                                       task.padding, task.dilation, rest};
  if (method == Method::Direct ||
      !convolve_unpacked_by_winograd(unpacked, method, scale.data(), bias)) {
    as_gemm(unpacked, {task.weight.size(2), task.weight.size(3)}, task.groups, bias,
            [&](const PackedGemm& gemm) { pack_and_multiply(gemm, task.weight, scale.data()); });
  }
  if (!in_place) launch(CopyTask{task.out, out});
  return true;
}

}  // namespace rt::cpu::RT_ISA
