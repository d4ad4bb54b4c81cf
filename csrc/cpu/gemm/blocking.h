#pragma once

#include "cpu/caches.h"
#include "cpu/gemm/micro_kernel.h"
#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_LEVEL {

struct ProductShape {
  int64_t batches, rows, cols, depth;
};

// How a product is cut up. A task is `rows` x `cols` of the output, made `depth` at a time.
struct Blocking {
  int64_t rows, cols, depth;
};

// The size of the fewest equal pieces of `total` that are at most `most`, in multiples of `step`.
inline int64_t even_piece(int64_t total, int64_t most, int64_t step) {
  most = std::max(most / step, int64_t{1}) * step;
  return round_up(ceil_div(total, ceil_div(total, most)), step);
}

template <class T>
Blocking choose_blocking(const ProductShape& shape, int workers) {
  constexpr int64_t kPanel = kPanelCols<T>;
  // A block of B is used again for every kTileRows rows, so it must stay in the L2 cache, beside
  // the rows of A and of the output that pass through.
  const int64_t block_elements = caches().l2_bytes * 3 / 5 / sizeof(T);
  // The deeper a tile, the less its start and its stores count.
  constexpr int64_t kUsualDepth = 768, kMostDepth = 2048, kMostCols = 512, kMostRows = 192;

  int64_t most_cols = std::min(kMostCols, block_elements / std::min(shape.depth, kUsualDepth));
  // Workers that share columns each pack them, which only many rows make up for.
  const int64_t sharers = ceil_div(workers, shape.batches);
  const int64_t row_groups =
      std::clamp<int64_t>(shape.rows / std::max<int64_t>(shape.cols, 96), 1, sharers);
  const int64_t col_groups = ceil_div(sharers, row_groups);
  const int64_t blocks = round_up(ceil_div(shape.cols, most_cols), col_groups);
  const int64_t cols = round_up(ceil_div(shape.cols, blocks), kPanel);

  const int64_t depth =
      even_piece(shape.depth, std::min(kMostDepth, block_elements / cols), kPrefetchSpacing);
  // Several tasks for each worker even out their speeds. 24 rows are whole tiles and whole squares
  // of a transposed store.
  const int64_t tasks_per_block = ceil_div(workers > 1 ? 12 * workers : 1, shape.batches * blocks);
  const int64_t most_rows = std::min<int64_t>(ceil_div(shape.rows, tasks_per_block), kMostRows);
  return {even_piece(shape.rows, most_rows, 24), cols, std::min(depth, shape.depth)};
}

}  // namespace rt::cpu::RT_LEVEL
