// An indexed matmul: a row is an element of a filter, a column is a filter, and the depth is the
// output positions of all images. Only the output's gradient is packed.
#include <numeric>

#include "core/parallel.h"
#include "cpu/blocking.h"
#include "cpu/caches.h"
#include "cpu/convolution/gradients.h"
#include "cpu/gemm/indexed_kernel.h"
#include "cpu/gemm/pack.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// Where in `input` the elements of a filter's first patch lie, in the order of the filter's memory.
std::vector<int64_t> element_offsets(const ConvolutionBackwardTask& task, const Tensor& input) {
  const Dims &from = input.strides(), &to = task.weight.strides();
  const int64_t channels = task.weight.size(1);
  const AxisTriple& step = task.dilation;
  std::vector<int64_t> offsets(task.weight.numel() / task.weight.size(0));
  for_each_point(extents_of(task.weight), [&](int64_t z, int64_t y, int64_t x) {
    const int64_t tap = z * step[0] * from[2] + y * step[1] * from[3] + x * step[2] * from[4];
    for (int64_t c = 0; c < channels; ++c)
      offsets[c * to[1] + z * to[2] + y * to[3] + x * to[4]] = c * from[1] + tap;
  });
  return offsets;
}

// Where the patches start, for some output positions of the whole batch.
void find_patches(std::span<int64_t> offsets, const ConvolutionBackwardTask& task,
                  const Tensor& input, int64_t first) {
  const auto [depth, height, width] = extents_of(task.grad);
  const Dims& strides = input.strides();
  const int64_t step = task.stride[2] * strides[4];
  int64_t x = first % width, y = first / width % height, z = first / width / height % depth,
          image = first / width / height / depth;
  for (auto offset = offsets.begin(); offset != offsets.end(); x = 0) {
    const int64_t line =
        image * strides[0] + z * task.stride[0] * strides[2] + y * task.stride[1] * strides[3];
    for (; x < width && offset != offsets.end(); ++x) *offset++ = line + x * step;
    if (++y == height) y = 0, ++z;
    if (z == depth) z = 0, ++image;
  }
}

}  // namespace

void weight_gradient(const ConvolutionBackwardTask& task) {
  constexpr int64_t kCols = kPanelCols<float>;
  const Tensor input = with_margins(task.input, task.padding, task.padding);
  const Tensor grad = *try_flattened(task.grad);
  const std::vector<int64_t> elements = element_offsets(task, input);
  const int64_t rows = elements.size(), filters = grad.size(1) / task.groups;
  const int64_t depth = grad.size(0) * grad.size(2), widest = panel_width<float>(filters);
  const int64_t block_rows =
      even_piece(rows, caches().l2_bytes / 3 / (widest * sizeof(float)), kTileRows);
  const int64_t down = ceil_div(rows, block_rows), across = ceil_div(filters, kCols);
  const int64_t blocks = task.groups * across * down, slice = cached_depth(widest);

  // Few blocks are evened out by splitting the depth. Each split has sums of its own, so the
  // result does not depend on which thread comes first.
  const int workers = worker_count(task.weight.numel() * depth, kMatmulGrain);
  const int64_t splits =
      blocks >= 8 * workers
          ? 1
          : std::min(workers / std::gcd<int64_t>(blocks, workers), ceil_div(depth, slice));
  const Dims flat{1, task.weight.numel()};
  const Tensor out = task.grad_weight->as_strided(flat, contiguous_strides(flat));
  const Tensor shares =
      splits == 1 ? out : Tensor::empty(out.device(), {splits, flat[1]}, out.dtype());

  parallel_tasks(blocks * splits, workers, [&](auto next) {
    const Scratch<float> sums(block_rows * widest), panel(slice * widest);
    const Scratch<IndexedRow> starts(block_rows);
    const Scratch<int64_t> patches(slice);
    while (const auto job = next()) {
      const int64_t split = *job / blocks, block = *job % blocks, group = block / down / across;
      const int64_t first_row = block % down * block_rows, col = block / down % across * kCols;
      const int64_t count = std::min(block_rows, rows - first_row);
      const int64_t cols = std::min(kCols, filters - col), width = panel_width<float>(cols);
      const int64_t filter = group * filters + col;
      for (int64_t i = 0; i < count; ++i) starts[i] = {elements[first_row + i], i * width};
      std::fill_n(sums.data(), count * width, 0);
      if (cols < width) std::fill_n(panel.data(), slice * width, 0);

      const float* const channels =
          input.data<float>() + group * task.weight.size(1) * input.stride(1);
      const int64_t end = depth * (split + 1) / splits;
      for (int64_t k = depth * split / splits; k < end; k += slice) {
        const std::span offsets(patches.data(), std::min(slice, end - k));
        find_patches(offsets, task, input, k);
        for_each_image(grad, k, offsets.size(), [&](Tile pixels, int64_t done, int64_t length) {
          copy_tile(Tile::of(&panel[done * width], width), pixels.at(0, filter), length, cols);
        });
        multiply_indexed(
            {channels, std::span(starts.data(), count), offsets, panel.data(), width, sums.data()});
      }
      copy_tile(Tile::of(shares, split * flat[1], 1, rows).at(first_row, filter),
                Tile::of(sums.data(), width), count, cols);
    }
  });
  if (splits > 1) launch(ReduceTask{ReduceOp::Sum, DType::Float32, out, shares});
}

}  // namespace rt::cpu::RT_ISA
