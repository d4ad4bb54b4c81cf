#include "cpu/gemm/small_matrices.h"

#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

// A run of a series' matrices, transposed: one element of each lies side by side.
template <class T>
class Interleaved {
  static constexpr int64_t kAtOnce = SmallMatmuls<T>::kAtOnce;

 public:
  Interleaved(T* data, const MatrixSeries& series, int64_t rows, int64_t cols)
      : data_(data), series_(series), lines_(rows), length_(cols) {
    Tile& first = series_.first;
    if (cols == 1 || (rows > 1 && first.row_stride < first.col_stride)) {
      first = first.transposed();
      std::swap(lines_, length_);
      row_pitch = kAtOnce, col_pitch = rows * kAtOnce;
    } else {
      row_pitch = cols * kAtOnce, col_pitch = kAtOnce;
    }
    if (first.row_stride == length_ * first.col_stride) length_ *= std::exchange(lines_, 1);
  }

  T* data() const { return data_; }
  T* end() const { return data_ + lines_ * length_ * kAtOnce; }

  void load(int64_t first, int64_t count) const {
    for (int64_t i = 0; i < lines_; ++i) copy_tile(staged(i), stored(i, first), length_, count);
  }
  void store(int64_t first, int64_t count) const {
    for (int64_t i = 0; i < lines_; ++i) copy_tile(stored(i, first), staged(i), length_, count);
  }

  int64_t row_pitch, col_pitch;

 private:
  Tile staged(int64_t line) const { return Tile::of(data_ + line * length_ * kAtOnce, kAtOnce); }
  Tile stored(int64_t line, int64_t first) const {
    const Tile start = series_.first.at(line, 0).moved(first * series_.step);
    return {start.data, start.dtype, start.col_stride, series_.step};
  }

  T* const data_;
  MatrixSeries series_;
  int64_t lines_, length_;
};

}  // namespace

template <class T>
[[gnu::flatten]] void multiply_small_matrices(const SmallMatmuls<T>& matmuls, int64_t begin,
                                              int64_t end) {
  using V = Vec<T>;
  constexpr int64_t kAtOnce = SmallMatmuls<T>::kAtOnce;
  constexpr int kVectors = std::min<int>(kAtOnce / V::kLanes, 8);
  const int64_t rows = matmuls.rows, cols = matmuls.cols, depth = matmuls.depth;
  alignas(64) T staging[SmallMatmuls<T>::kMostElements * kAtOnce];
  const Interleaved<T> a(staging, matmuls.a, rows, depth), b(a.end(), matmuls.b, depth, cols),
      out(b.end(), matmuls.out, rows, cols);
  if (end - begin < kAtOnce) std::fill(staging, b.end(), 0);

  for (int64_t first = begin; first < end; first += kAtOnce) {
    const int64_t count = std::min(kAtOnce, end - first);
    if (first == begin || matmuls.a.step) a.load(first, count);
    if (first == begin || matmuls.b.step) b.load(first, count);
    for (int64_t lane = 0; lane < count; lane += kVectors * V::kLanes) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t col = 0; col < cols; ++col) {
          const T* x = a.data() + row * a.row_pitch + lane;
          const T* y = b.data() + col * b.col_pitch + lane;
          const V bias = matmuls.bias.data ? *matmuls.bias.at(row, col).data : 0;
          V sums[kVectors];
          unrolled<kVectors>([&](int v) { sums[v] = 0; });
          for (int64_t k = 0; k < depth; ++k, x += a.col_pitch, y += b.row_pitch) {
            unrolled<kVectors>([&](int v) {
              sums[v] = fma(V::load(x + v * V::kLanes), V::load(y + v * V::kLanes), sums[v]);
            });
          }
          T* const z = out.data() + row * out.row_pitch + col * out.col_pitch + lane;
          unrolled<kVectors>([&](int v) { (sums[v] + bias).store(z + v * V::kLanes); });
        }
      }
    }
    out.store(first, count);
  }
}

template void multiply_small_matrices(const SmallMatmuls<float>&, int64_t, int64_t);
template void multiply_small_matrices(const SmallMatmuls<double>&, int64_t, int64_t);

}  // namespace rt::cpu::RT_ISA
