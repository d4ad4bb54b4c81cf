#include "cpu/gemm/gemm.h"

#include "core/parallel.h"
#include "cpu/device.h"
#include "cpu/gemm/few_vectors.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// All of B, packed: a block after a block, and within each a slice after a slice.
template <class T>
Tensor pack_ahead(const Gemm<T>& gemm, const Blocking& blocking, int workers) {
  const MatmulShape& shape = gemm.shape;
  const int64_t across = ceil_div(shape.cols, blocking.cols);
  const int64_t panels = ceil_div(shape.cols, kPanelCols<T>),
                slices = ceil_div(shape.depth, blocking.depth);
  const int64_t parts = ceil_div(workers, shape.batches * panels * slices);
  const Tensor packed =
      Tensor::empty(device(), {shape.batches * across, shape.depth * blocking.cols}, dtype_of<T>);
  parallel_for(shape.batches * panels * slices * parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t part = i % parts, k = i / parts % slices * blocking.depth;
      const int64_t col = i / parts / slices % panels * kPanelCols<T>,
                    batch = i / parts / slices / panels;
      const int64_t depth = std::min(blocking.depth, shape.depth - k);
      const int64_t first = depth * part / parts, count = depth * (part + 1) / parts - first;
      T* const block = packed.data<T>() + (batch * across + col / blocking.cols) * packed.size(1);
      T* const panel = block + k * blocking.cols + col % blocking.cols * depth;
      if (count == 0) continue;
      gemm.pack(panel + first * panel_width<T>(shape.cols - col), batch, k + first, count, col,
                std::min<int64_t>(kPanelCols<T>, shape.cols - col));
    }
  });
  return packed;
}

// One thread's share of a matmul.
template <class T>
class Worker {
  static constexpr int kLanes = Vec<T>::kLanes;
  static constexpr int kMostStrays = std::min(2 * kFewVectors, kLanes * 5 / 8);
  static constexpr int64_t kStagedRows = 8 * kTileRows;
  static constexpr int64_t kMostKeptBytes = 4 << 20;

 public:
  // `packed` is null, or what pack_ahead made.
  Worker(const Gemm<T>& gemm, const Blocking& blocking, T* packed)
      : gemm_(gemm),
        shape_(gemm.shape),
        blocking_(blocking),
        packed_(packed),
        keeps_panels_(packed || (shape_.rows > blocking.rows &&
                                 shape_.depth * blocking.cols * sizeof(T) <= kMostKeptBytes)),
        panels_(packed ? 0 : (keeps_panels_ ? shape_.depth : blocking.depth) * blocking.cols),
        sums_(blocking.rows * blocking.cols),
        staged_(kStagedRows * blocking.depth) {}

  // Consecutive tasks go down the rows of one block of columns, and reuse its packed panels.
  void run(int64_t task) {
    const int64_t down = ceil_div(shape_.rows, blocking_.rows);
    const int64_t across = ceil_div(shape_.cols, blocking_.cols);
    const int64_t block = task / down, batch = block / across;
    const int64_t first_row = task % down * blocking_.rows,
                  first_col = block % across * blocking_.cols;
    rows_ = std::min(blocking_.rows, shape_.rows - first_row);
    cols_ = std::min(blocking_.cols, shape_.cols - first_col);
    const int64_t last_cols = cols_ % kPanelCols<T>;
    stray_cols_ = last_cols <= kMostStrays && blocking_.depth >= 64 && !packed_ ? last_cols : 0;

    const typename Gemm<T>::Matrices matrices = gemm_.matrices(batch);
    const Tile out = matrices.out.at(first_row, first_col);
    const bool in_place = out.has_rows_of<T>() && (cols_ - stray_cols_) % kLanes == 0;
    const Tile sums = in_place ? out : Tile::of(sums_.data(), blocking_.cols);
    const bool packed = packed_ || (keeps_panels_ && std::exchange(packed_block_, block) == block);
    T* const kept = packed_ ? packed_ + block * shape_.depth * blocking_.cols : panels_.data();

    for (int64_t k = 0; k < shape_.depth; k += blocking_.depth) {
      depth_ = std::min(blocking_.depth, shape_.depth - k);
      T* panels = kept + (keeps_panels_ ? k * blocking_.cols : 0);
      if (!packed) pack(panels, batch, k, first_col);
      const Addend<T> addend = k == 0 ? matrices.bias.at(first_row, first_col)
                                      : Addend<T>{sums.as<T>(), sums.row_stride};
      // After these rows come the same rows further along, or else the next task's.
      const bool last = k + depth_ == shape_.depth;
      const Tile following =
          streamed()
              ? (last ? matrices.b.at(0, first_col + cols_) : matrices.b.at(k + depth_, first_col))
              : (last ? matrices.a.at(first_row + rows_, 0) : matrices.a.at(first_row, k + depth_));
      multiply_block(matrices.a.at(first_row, k), following, panels, sums, addend);
    }
    if (!in_place) copy_tile(out, sums, rows_, cols_);
    gemm_.finish(batch, first_row, rows_, first_col, cols_);
  }

 private:
  // Stray columns would leave most of a vector idle. They are stored as rows, for dot products.
  void pack(T* panels, int64_t batch, int64_t k, int64_t first_col) {
    gemm_.pack(panels, batch, k, depth_, first_col, cols_);
    if (stray_cols_ == 0) return;
    T* strays = panels + (cols_ - stray_cols_) * depth_;
    copy_tile(Tile::of(staged_.data(), depth_), Tile::of(strays, 1, kLanes), stray_cols_, depth_);
    std::copy_n(staged_.data(), stray_cols_ * depth_, strays);
  }

  void multiply_block(const Tile& a, const Tile& following, const T* panels, const Tile& sums,
                      const Addend<T>& addend) {
    // Half types are widened a tile's rows at a time. Columns are transposed many rows at a time.
    const int64_t group_rows = a.col_stride == 1 ? kTileRows : kStagedRows;
    for (int64_t group = 0; group < rows_; group += group_rows) {
      const int64_t count = std::min(group_rows, rows_ - group);
      const Tile staged = rows_of(a.at(group, 0), count, depth_, staged_.data());
      for (int64_t row = group; row < group + count; row += kTileRows) {
        multiply_rows(staged.at(row - group, 0), std::min<int64_t>(kTileRows, rows_ - row),
                      streamed() ? share_of_b(following, row) : next_rows_of_a(a, following, row),
                      panels, sums.at(row, 0), addend.at(row, 0));
      }
    }
  }

  bool streamed() const { return blocking_.packing == Blocking::Streamed; }

  Prefetch next_rows_of_a(const Tile& a, const Tile& following, int64_t row) const {
    const Tile next = row + kTileRows < rows_ ? a.at(row + kTileRows, 0) : following;
    const int bytes = size_of(next.dtype);
    return {next.data, next.row_stride * bytes, next.col_stride == 1 ? kTileRows : 0,
            kPrefetchSpacing * bytes};
  }

  Prefetch share_of_b(const Tile& following, int64_t row) const {
    const bool by_rows = following.col_stride == 1;
    const Tile lines = by_rows ? following : following.transposed();
    const int64_t count = by_rows ? blocking_.depth : blocking_.cols,
                  length = by_rows ? blocking_.cols : depth_;
    const int64_t tiles = ceil_div(rows_, kTileRows), tile = row / kTileRows;
    const int64_t first = count * tile / tiles, bytes = size_of(lines.dtype);
    return {lines.at(first, 0).data, lines.row_stride * bytes,
            int(count * (tile + 1) / tiles - first),
            int(ceil_div(length * bytes * kPrefetchSpacing, depth_))};
  }

  // One tile's rows against every panel.
  void multiply_rows(const Tile& a, int rows, const Prefetch& ahead, const T* panels,
                     const Tile& sums, const Addend<T>& addend) {
    const int cols = cols_ - stray_cols_;
    multiply_strip<T>({a.as<T>(), a.row_stride, panels, depth_, depth_, sums.as<T>(),
                       sums.row_stride, addend, ahead},
                      rows, round_up(cols, kLanes));
    if (stray_cols_ == 0) return;

    T dots[kMostStrays][kTileRows];
    for (int first = 0; first < stray_cols_; first += kFewVectors) {
      multiply_few_vectors<T>({a, rows, depth_, panels + (cols + first) * depth_, depth_,
                               std::min(kFewVectors, stray_cols_ - first), dots[first], kTileRows});
    }
    for (int row = 0; row < rows; ++row) {
      for (int col = cols; col < cols_; ++col) {
        const T* added = addend.at(row, col).data;
        *sums.at(row, col).as<T>() = dots[col - cols][row] + (added ? *added : 0);
      }
    }
  }

  const Gemm<T>& gemm_;
  const MatmulShape shape_;
  const Blocking blocking_;
  T* const packed_;
  const bool keeps_panels_;
  const Scratch<T> panels_, sums_, staged_;
  int64_t packed_block_ = -1;
  int64_t rows_ = 0, cols_ = 0, depth_ = 0;  // Of the block in hand.
  int stray_cols_ = 0;
};

}  // namespace

template <class T>
void Gemm<T>::run() const {
  const int workers =
      worker_count(shape.batches * shape.rows * shape.cols * shape.depth, kMatmulGrain);
  const Tile b = matrices(0).b;
  const Contiguous contiguous = b.col_stride == 1   ? Contiguous::Rows
                                : b.row_stride == 1 ? Contiguous::Columns
                                                    : Contiguous::Nothing;
  const Blocking blocking =
      choose_blocking(shape, {kTileRows, kPanelCols<T>, sizeof(T)}, workers, contiguous);
  const Tensor packed =
      blocking.packing == Blocking::Ahead ? pack_ahead(*this, blocking, workers) : Tensor();
  const int64_t tasks =
      shape.batches * ceil_div(shape.cols, blocking.cols) * ceil_div(shape.rows, blocking.rows);
  parallel_tasks(tasks, workers, [&](auto next) {
    Worker<T> worker(*this, blocking, packed.defined() ? packed.data<T>() : nullptr);
    while (const auto task = next()) worker.run(*task);
  });
}

template class Gemm<float>;
template class Gemm<double>;

}  // namespace rt::cpu::RT_ISA
