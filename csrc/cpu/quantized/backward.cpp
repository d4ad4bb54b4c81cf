// The sums run across the weight's scales, so integer instructions are of no use. Instead a few
// columns at a time are decoded into the L1 cache. They come out transposed, as the rows that the
// float micro-kernel broadcasts from, so it is the result's transpose that is computed.
#include "cpu/quantized/backward.h"

#include <numeric>

#include "core/parallel.h"
#include "cpu/blocking.h"
#include "cpu/gemm/pack.h"
#include "cpu/quantized/decode.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

using namespace quantized;

// The packed gradient and the sums share the L2 cache.
constexpr int64_t kSlice = 16 * kPanelRows, kMostTokens = 192, kMostBlocks = 12;
constexpr int kLanes = Vec<float>::kLanes;

// Part of the result: `tokens` of its rows, in the columns of some blocks.
struct Job {
  int64_t first_token, tokens, first_block, end_block;
};

template <int Bits>
void run_job(const QuantizedMatmulTask& task, const Job& job) {
  const Matrix matrix = task.weight.matrix();
  const int64_t rows = task.input.size(1), width = round_up(job.tokens, kLanes);
  const int64_t first_col = job.first_block * kBlockCols;
  const int64_t cols = std::min(job.end_block * kBlockCols, task.out.size(1)) - first_col;
  constexpr int64_t kPitch = kSlice + kPanelRows;
  const int64_t sums_pitch = width + kLanes;
  const Scratch<float> panels(kSlice * width), weights(kBlockCols * kPitch),
      sums(cols * sums_pitch);
  const Tile grad = Tile::matrix(task.input).at(job.first_token, 0).transposed();
  const float limit = largest_finite(task.out.dtype());

  for (int64_t k = 0; k < rows; k += kSlice) {
    const int64_t depth = std::min(kSlice, rows - k), first_panel = k / kPanelRows;
    pack_panels(panels.data(), grad.at(k, 0), depth, job.tokens);
    for (int64_t block = job.first_block; block < job.end_block; ++block) {
      for (int64_t panel = 0; panel < panel_count(depth); ++panel) {
        decode_block<Bits>(&weights[panel * kPanelRows], kPitch,
                           matrix.block(first_panel + panel, block), limit);
      }
      // Each tile prefetches the next block of a few panels. It need not exist.
      const Block next = block + 1 < job.end_block
                             ? matrix.block(first_panel, block + 1)
                             : matrix.block(first_panel + panel_count(kSlice), job.first_block);
      const int bytes = matrix.format.block_bytes();
      const int64_t col = block * kBlockCols - first_col;
      const int64_t count = std::min<int64_t>(kBlockCols, cols - col);
      const int64_t tiles = ceil_div(count, kTileRows),
                    ahead = ceil_div(panel_count(kSlice), tiles);
      for (int64_t tile = 0, row = 0, height; tile < tiles; ++tile, row += height) {
        height = count / tiles + (tile < count % tiles);
        float* const c = &sums[(col + row) * sums_pitch];
        const Prefetch prefetch{
            reinterpret_cast<const std::byte*>(next.words) + tile * ahead * matrix.blocks * bytes,
            matrix.blocks * bytes, int(ahead), int(ceil_div(bytes * kPrefetchSpacing, depth))};
        multiply_strip<float>(
            {&weights[row * kPitch], kPitch, panels.data(), depth, depth, c, sums_pitch,
             Addend<float>{k > 0 ? c : nullptr, sums_pitch}, prefetch},
            height, width);
      }
    }
  }
  copy_tile(Tile::matrix(task.out).at(job.first_token, first_col),
            Tile::of(sums.data(), sums_pitch).transposed(), job.tokens, cols);
}

}  // namespace

void multiply_backward(const QuantizedMatmulTask& task) {
  const int64_t all_tokens = task.out.size(0), blocks = block_count(task.out.size(1));
  const int workers = worker_count(task.out.numel() * task.input.size(1), kMatmulGrain);
  // Each job packs its tokens and decodes its weights, so both should be many.
  const bool are_scarce = ceil_div(all_tokens, kMostTokens) * blocks < 3 * workers;
  const int64_t tokens = even_piece(all_tokens, are_scarce ? 0 : kMostTokens, kPanelCols<float>);
  const int64_t down = ceil_div(all_tokens, tokens);
  const int64_t step = down < 4 * workers ? workers / std::gcd(down, workers) : 1;
  const int64_t across = std::min(blocks, round_up(ceil_div(blocks, kMostBlocks), step));
  parallel_tasks(down * across, workers, [&](auto next) {
    while (const auto number = next()) {
      const int64_t first = *number % down * tokens, group = *number / down;
      const Job job{first, std::min(tokens, all_tokens - first), blocks * group / across,
                    blocks * (group + 1) / across};
      with_bits(*task.weight.format, [&]<int Bits> { run_job<Bits>(task, job); });
    }
  });
}

}  // namespace rt::cpu::RT_ISA
