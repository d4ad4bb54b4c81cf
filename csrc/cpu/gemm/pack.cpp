#include "cpu/gemm/pack.h"

#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

// Whole panels from contiguous rows. Reading row by row suits the hardware's prefetcher.
template <class S>
[[gnu::flatten]] void pack_rows(Widened<S>* panels, const Tile& b, int64_t depth, int64_t cols) {
  using T = Widened<S>;
  constexpr int kWidth = kPanelCols<T>, kLanes = Vec<T>::kLanes;
  constexpr int kRowsAtOnce = 4, kRowsAhead = 8;
  const int64_t stride = b.row_stride;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t rows = std::min<int64_t>(kRowsAtOnce, depth - first);
    for (int64_t col = 0; col < cols; col += kWidth) {
      const S* source = b.as<S>() + first * stride + col;
      T* target = panels + col * depth + first * kWidth;
      for (int64_t row = 0; row < rows; ++row, source += stride, target += kWidth) {
        unrolled<kTileVectors>([&](int v) {
          if (v * kLanes * sizeof(S) % 64 == 0) prefetch(source + kRowsAhead * stride + v * kLanes);
          load_widened(source + v * kLanes).store(target + v * kLanes);
        });
      }
    }
  }
}

}  // namespace

template <class T>
void pack_panels(T* panels, const Tile& b, int64_t depth, int64_t cols) {
  int64_t col = 0;
  if (b.col_stride == 1) {
    with_type(b.dtype, [&]<class S> {
      // Any other dtype, such as a mask's, is left to the general copy.
      if constexpr (std::is_same_v<Widened<S>, T>) {
        col = cols / kPanelCols<T> * kPanelCols<T>;
        pack_rows<S>(panels, b, depth, col);
      }
    });
  }
  for (; col < cols; col += kPanelCols<T>) {
    const int64_t width = panel_width<T>(cols - col);
    T* panel = panels + col * depth;
    if (cols - col < width) std::fill_n(panel, width * depth, 0);
    copy_tile(Tile::of(panel, width), b.at(0, col), depth, std::min(width, cols - col));
  }
}

template void pack_panels(float*, const Tile&, int64_t, int64_t);
template void pack_panels(double*, const Tile&, int64_t, int64_t);

}  // namespace rt::cpu::RT_ISA
