#include "cpu/gemm/packed_gemm.h"

#include "core/parallel.h"
#include "cpu/blocking.h"
#include "cpu/fusion/epilogue.h"
#include "cpu/fusion/interpreter.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int kLanes = Vec<float>::kLanes, kTileCols = kPanelCols<float>;
constexpr int64_t kShortRow = 512;  // Prefetching longer rows would evict those in use.

// The part of the depth that a tile goes through at once.
struct Slice {
  int64_t first_run, runs, first_k, depth;
};

struct Plan {
  Plan(const PackedGemm& gemm, int workers) {
    const int64_t piece = even_piece(gemm.segment_length, kMostPackedDepth, kStepsPerTurn);
    for (int64_t segment : gemm.segments) {
      for (int64_t k = 0; k < gemm.segment_length; k += piece) {
        const Run run{segment + k, std::min(piece, gemm.segment_length - k)};
        if (slices.empty() || slices.back().depth + run.length > kMostPackedDepth) {
          slices.push_back({std::ssize(runs), 0, depth, 0});
        }
        runs.push_back(run);
        ++slices.back().runs;
        slices.back().depth += run.length;
        depth += run.length;
      }
    }
    blocking = choose_packed_blocking({gemm.batches, gemm.rows, gemm.cols, slices[0].depth},
                                      {kTileRows, std::max(kTileCols, kPackedCols), sizeof(float)},
                                      workers);
    across = ceil_div(gemm.cols, blocking.cols);
    tasks = gemm.batches * blocking.bands * across;
  }

  std::vector<Run> runs;
  std::vector<Slice> slices;
  PackedBlocking blocking;
  int64_t depth = 0, across, tasks;
};

// One thread's share of a matmul.
class Worker {
 public:
  Worker(const PackedGemm& gemm, const Plan& plan)
      : gemm_(gemm),
        plan_(plan),
        relu_(is_relu(gemm.activation)),
        starts_(ceil_div(gemm.rows, plan.blocking.bands) + 2 * kTileRows),
        zeros_(plan.blocking.cols) {
    if (gemm.activation && !relu_)
      activation_.emplace(*gemm.activation, kTileRows * plan.blocking.cols);
    std::fill_n(zeros_.data(), plan.blocking.cols, 0);
    tile_.panel_stride = plan.depth * kPackedCols;
    tile_.c_stride = gemm.out_stride;
  }

  void run(int64_t task) {
    const bool new_band = std::exchange(band_, task / plan_.across) != task / plan_.across;
    if (new_band) enter_band();
    const float* const weights = weights_of(task);
    for (const Slice& slice : plan_.slices) {
      const float* const part = weights + slice.first_k * kPackedCols;
      const float* const following = &slice == &plan_.slices.back()
                                         ? weights_of(std::min(task + 1, plan_.tasks - 1))
                                         : part + slice.depth * kPackedCols;
      multiply_slice(slice, task % plan_.across * plan_.blocking.cols, part,
                     gemm_.upcoming ? gemm_.upcoming + (part - gemm_.b) : following, new_band);
    }
  }

 private:
  void enter_band() {
    const int64_t bands = plan_.blocking.bands, band = band_ % bands;
    const int64_t tiles = ceil_div(gemm_.rows, kTileRows);
    const auto boundary = [&](int64_t index) {
      return gemm_.rows * (tiles * index / bands) / tiles;
    };
    batch_ = band_ / bands;
    first_row_ = boundary(band);
    rows_ = boundary(band + 1) - first_row_;

    const RowGrid& grid = gemm_.grid;
    int64_t x = first_row_ % grid.width, y = first_row_ / grid.width % grid.height;
    const float* image = gemm_.a + batch_ * gemm_.a_batch_stride +
                         first_row_ / grid.width / grid.height * grid.image_stride;
    for (int64_t row = 0; row < rows_; ++row) {
      starts_[row] = image + y * grid.line_stride + x * grid.step;
      if (++x < grid.width) continue;
      x = 0;
      if (++y == grid.height) y = 0, image += grid.image_stride;
    }
  }

  const float* weights_of(int64_t task) const {
    const int64_t batch = task / plan_.across / plan_.blocking.bands;
    const int64_t col = task % plan_.across * plan_.blocking.cols;
    return gemm_.b + (batch * round_up(gemm_.cols, kPackedCols) + col) * plan_.depth;
  }

  // Each tile prefetches a share of the `following` weights, so they arrive behind the arithmetic.
  void multiply_slice(const Slice& slice, int64_t first_col, const float* weights,
                      const float* following, bool cold_rows) {
    const bool first = slice.first_k == 0, last = &slice == &plan_.slices.back();
    const int64_t cols = std::min(plan_.blocking.cols, gemm_.cols - first_col);
    const int64_t channel = batch_ * gemm_.cols + first_col;
    const float* const bias = first && gemm_.bias ? gemm_.bias + channel : zeros_.data();
    float* out =
        gemm_.out + batch_ * gemm_.out_batch_stride + first_row_ * gemm_.out_stride + first_col;
    const float* addend = !first ? out
                          : gemm_.residual
                              ? gemm_.residual + first_row_ * gemm_.residual_stride + channel
                              : nullptr;
    tile_.a = starts_.data();
    tile_.runs = {&plan_.runs[slice.first_run], size_t(slice.runs)};
    tile_.relu = relu_ && last;
    tile_.addend_stride = first ? gemm_.residual_stride : gemm_.out_stride;

    const int64_t tiles = ceil_div(rows_, kTileRows);
    const int64_t share = ceil_div(slice.depth * kPackedCols * sizeof(float), tiles);
    const auto* ahead = reinterpret_cast<const std::byte*>(following);
    tile_.next_b.step = ceil_div(kStepsPerTurn * kPackedCols * sizeof(float), tiles);
    // Short rows that follow one another are prefetched too, a share with each panel.
    const bool fetch_rows = cold_rows && gemm_.grid.step == plan_.depth && plan_.depth <= kShortRow;
    const int64_t row_share =
        fetch_rows ? ceil_div(kTileRows * sizeof(float), ceil_div(cols, kTileCols)) : 0;
    tile_.next_a.step = row_share * kStepsPerTurn;

    // Tiles of even height: a low one could not keep the multipliers busy.
    const int64_t low = rows_ / tiles, high_tiles = rows_ % tiles;
    for (int64_t i = 0; i < tiles; ++i, ahead += share) {
      const int rows = low + (i < high_tiles);
      const PackedKernel kernel = packed_kernel(rows, kTileVectors, tile_.next_b.step);
      tile_.next_a.first = reinterpret_cast<const std::byte*>(tile_.a[rows - 1] +
                                                              (fetch_rows ? gemm_.grid.step : 0));
      for (int64_t col = 0; col < cols; col += kTileCols) {
        const int64_t panel = col / kPackedCols * tile_.panel_stride;
        tile_.b = weights + panel + col % kPackedCols;
        tile_.next_b.first = ahead + panel * sizeof(float);
        tile_.c = out + col;
        tile_.bias = bias + col;
        tile_.addend = addend ? addend + col : nullptr;
        col + kTileCols <= cols ? kernel(tile_) : multiply_edge(rows, cols - col);
        tile_.next_a.first += row_share * slice.depth;
      }
      if (last && activation_) {
        const Tile in_place[] = {Tile::of(out, gemm_.out_stride), Tile::of(out, gemm_.out_stride)};
        activation_->run(in_place, rows, cols);
      }
      tile_.a += rows;
      out += rows * tile_.c_stride;
      if (addend) addend += rows * tile_.addend_stride;
    }
  }

  // The last columns go through buffers, unless they are whole vectors.
  void multiply_edge(int rows, int cols) const {
    const PackedKernel kernel = packed_kernel(rows, ceil_div(cols, kLanes), tile_.next_b.step);
    if (cols % kLanes == 0) return kernel(tile_);
    float sums[kTileRows][kTileCols] = {}, bias[kTileCols] = {};
    const Tile buffer = Tile::of(sums[0], kTileCols);
    std::copy_n(tile_.bias, cols, bias);
    if (tile_.addend) copy_tile(buffer, Tile::of(tile_.addend, tile_.addend_stride), rows, cols);
    PackedTile edge = tile_;
    edge.addend = edge.c = sums[0];
    edge.addend_stride = edge.c_stride = kTileCols;
    edge.bias = bias;
    kernel(edge);
    copy_tile(Tile::of(tile_.c, tile_.c_stride), buffer, rows, cols);
  }

  const PackedGemm& gemm_;
  const Plan& plan_;
  const bool relu_;
  const Scratch<const float*> starts_;  // Of the band's rows in A.
  const Scratch<float> zeros_;
  std::optional<Interpreter<float>> activation_;
  int64_t band_ = -1, batch_ = 0, first_row_ = 0, rows_ = 0;
  PackedTile tile_ = {};
};

}  // namespace

int PackedGemm::workers() const {
  // Below a few rows, reading the weights takes the time.
  return worker_count(
      batches * std::max<int64_t>(rows, 4) * cols * segments.size() * segment_length, kMatmulGrain);
}

void PackedGemm::run(int workers) const {
  const Plan plan(*this, workers);
  parallel_tasks(plan.tasks, workers, [&](auto next) {
    Worker worker(*this, plan);
    while (const auto task = next()) worker.run(*task);
  });
}

}  // namespace rt::cpu::RT_ISA
