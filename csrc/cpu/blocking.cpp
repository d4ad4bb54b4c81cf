#include "cpu/blocking.h"

#include <cmath>

#include "cpu/caches.h"

namespace rt::cpu {
namespace {

// Several tasks for each worker even out their speeds.
constexpr int64_t kTasksPerWorker = 12, kFewestTasksPerWorker = 4;
constexpr int64_t kMostRows = 192, kMostCols = 512;
// The deeper a tile, the less its start and its stores count.
constexpr int64_t kUsualDepth = 768, kMostDepth = 2048;
constexpr int64_t kDepthStep = 16;  // Kernels prefetch once in so many steps.

// 24 rows are whole tiles and whole squares of a transposed store. Fewer do if tasks are scarce.
int64_t rows_of_a_task(int64_t rows, int64_t blocks, RegisterTile tile, int workers) {
  const int64_t down = workers > 1 ? ceil_div(kTasksPerWorker * workers, blocks) : 1;
  int64_t step = 4 * tile.rows;
  while (workers > 1 && step > tile.rows &&
         blocks * ceil_div(rows, step) < kFewestTasksPerWorker * workers) {
    step /= 2;
  }
  return even_piece(rows, std::min(ceil_div(rows, down), kMostRows), step);
}

// Whether B comes from beyond the L2 cache, for so few rows that waiting for it would count.
bool is_worth_streaming(const MatmulShape& shape, RegisterTile tile, int64_t sharers,
                        Contiguous b) {
  return b != Contiguous::Nothing && shape.rows <= (b == Contiguous::Rows ? 128 : 512) &&
         shape.rows < shape.cols && shape.cols >= kFewestTasksPerWorker * sharers * tile.cols &&
         shape.depth * shape.cols * tile.element_bytes > caches().l2_bytes;
}

// The block in use, its packed copy and the next block are in the L2 cache together. Memory is
// quickest in long runs, so a block of columns is deep, and one of rows nearly square.
Blocking streamed_blocking(const MatmulShape& shape, RegisterTile tile, int64_t sharers,
                           Contiguous b) {
  const int64_t elements = caches().l2_bytes / (b == Contiguous::Rows ? 8 : 3) / tile.element_bytes;
  const int64_t most_depth = b == Contiguous::Rows ? std::sqrt(2 * elements) : kUsualDepth;
  const int64_t depth = std::min(even_piece(shape.depth, most_depth, kDepthStep), shape.depth);
  const int64_t most_cols =
      std::min(elements / depth, shape.cols / sharers / kFewestTasksPerWorker);
  return {shape.rows, even_piece(shape.cols, most_cols, tile.cols), depth, Blocking::Streamed};
}

}  // namespace

Blocking choose_blocking(const MatmulShape& shape, RegisterTile tile, int workers, Contiguous b) {
  const int64_t sharers = ceil_div(workers, shape.batches);
  if (is_worth_streaming(shape, tile, sharers, b))
    return streamed_blocking(shape, tile, sharers, b);

  // A block of B is used again for every tile of rows, so it must stay in the L2 cache, beside the
  // rows of A and of the output that pass through.
  const int64_t block_elements = caches().l2_bytes * 3 / 5 / tile.element_bytes;
  const int64_t most_cols =
      std::clamp(block_elements / std::min(shape.depth, kUsualDepth), tile.cols, kMostCols);

  // A worker reads the least if its part of the output is square.
  const int64_t row_groups = std::clamp<int64_t>(
      std::sqrt(sharers * shape.rows / std::max<int64_t>(shape.cols, 96)), 1, sharers);
  const int64_t wanted = round_up(ceil_div(shape.cols, most_cols), ceil_div(sharers, row_groups));
  const int64_t cols = round_up(ceil_div(shape.cols, wanted), tile.cols);
  const int64_t blocks = shape.batches * ceil_div(shape.cols, cols);
  const int64_t depth =
      even_piece(shape.depth, std::min(kMostDepth, block_elements / cols), kDepthStep);

  // Packing ahead takes a parallel region of its own, which costs as much as packing this many.
  constexpr int64_t kRegionElements = 16384;
  const bool ahead = workers >= 3 * blocks && shape.depth * cols >= kRegionElements;
  return {rows_of_a_task(shape.rows, blocks, tile, workers), cols, std::min(depth, shape.depth),
          ahead ? Blocking::Ahead : Blocking::ByEachWorker};
}

PackedBlocking choose_packed_blocking(const MatmulShape& shape, RegisterTile tile, int workers) {
  // So many rows hide the time that their weights take to arrive.
  const int64_t many_rows = 8 * tile.rows;
  // The L2 cache holds a band of A, the weights in use and the next ones, which are prefetched.
  const int64_t lines = caches().l2_bytes / (shape.depth * tile.element_bytes);
  int64_t cols = even_piece(shape.cols, std::min(lines / 5, kMostCols), tile.cols);
  int64_t bands = ceil_div(shape.rows, std::clamp(lines / 2, many_rows, kMostRows));
  // A worker that keeps the same rows from layer to layer finds them in its own cache.
  if (shape.batches == 1) {
    bands = std::max(bands, std::min(round_up(bands, workers), shape.rows / many_rows));
  }

  for (;;) {
    const int64_t tasks = shape.batches * bands * ceil_div(shape.cols, cols);
    if (workers == 1 || tasks >= kTasksPerWorker * workers) break;
    const int64_t rows = shape.rows / bands;
    const bool narrowest = cols == tile.cols;
    const bool scarce = narrowest && tasks < kFewestTasksPerWorker * workers;
    if (rows >= 2 * (scarce ? tile.rows : many_rows) && (narrowest || rows > 2 * cols)) {
      bands *= 2;
    } else if (narrowest) {
      break;
    } else {
      cols = round_up(cols / 2, tile.cols);
    }
  }
  return {bands, cols};
}

}  // namespace rt::cpu
