// How a packed product is cut up. A task is `rows` x `cols` of one batch, made a slice of the depth
// at a time.
#pragma once

#include "cpu/gemm/blocking.h"
#include "cpu/gemm/packed_gemm.h"

namespace rt::cpu::RT_LEVEL {

class PackedPlan {
 public:
  struct Slice {
    int64_t first_run, runs, first_k, depth;
  };

  PackedPlan(const PackedGemm& gemm, int workers) {
    slice_depth(gemm);
    choose_blocks(gemm, workers);
  }

  std::vector<Run> runs;
  std::vector<Slice> slices;
  int64_t depth = 0, rows, cols, down, across, tasks;
  // A worker's tasks are consecutive: a band of the rows, or else of the columns.
  bool split_rows;

 private:
  void slice_depth(const PackedGemm& gemm) {
    // The deeper a tile, the less its start and its stores count.
    constexpr int64_t kMostDepth = 768;
    const int64_t piece = even_piece(gemm.segment_length, kMostDepth, kStepsPerTurn);
    for (int64_t segment : gemm.segments) {
      for (int64_t k = 0; k < gemm.segment_length; k += piece) {
        const Run run{segment + k, std::min(piece, gemm.segment_length - k)};
        if (slices.empty() || slices.back().depth + run.length > kMostDepth) {
          slices.push_back({std::ssize(runs), 0, depth, 0});
        }
        runs.push_back(run);
        ++slices.back().runs;
        slices.back().depth += run.length;
        depth += run.length;
      }
    }
  }

  void choose_blocks(const PackedGemm& gemm, int workers) {
    constexpr int64_t kColumnStep = std::max(kPanelCols<float>, kPackedCols);
    constexpr int64_t kMostRows = 192, kMostCols = 512, kTasksPerWorker = 12;
    // So many rows hide the time that their weights take to arrive.
    constexpr int64_t kManyRows = 8 * kTileRows;

    // A worker that keeps the same rows from layer to layer finds them in its own cache.
    split_rows = gemm.rows > gemm.cols || (gemm.batches == 1 && gemm.rows >= workers * kManyRows);
    const int64_t bands = round_up(ceil_div(gemm.rows, kMostRows), split_rows ? workers : 1);
    rows = ceil_div(gemm.rows, bands);
    // A slice of the weights stays in the L2 cache, beside the next one, while the rows pass by.
    const int64_t bytes = caches().l2_bytes * (rows < kManyRows ? 2 : 3) / 8;
    const int64_t fitting = bytes / sizeof(float) / slices[0].depth;
    cols = even_piece(gemm.cols, std::min(fitting, kMostCols), kColumnStep);

    // Several tasks for each worker even out their speeds.
    for (;;) {
      down = ceil_div(gemm.rows, rows), across = ceil_div(gemm.cols, cols);
      tasks = gemm.batches * down * across;
      if (workers == 1 || tasks >= kTasksPerWorker * workers) return;
      const bool narrowest = cols == kColumnStep;
      const int64_t fewest = narrowest && tasks < workers ? kTileRows : kManyRows;
      if (rows > fewest && (narrowest || rows > 2 * cols)) {
        rows = ceil_div(rows, 2);
      } else if (narrowest) {
        return;
      } else {
        cols = round_up(cols / 2, kColumnStep);
      }
    }
  }
};

}  // namespace rt::cpu::RT_LEVEL
