#include "cpu/gemm/micro_kernel.h"

#include <array>

#include "core/dims.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

template <class T, int Rows, int Vectors>
[[gnu::flatten]] void multiply_tile(const StripMatmul<T>& matmul, int64_t first_col,
                                    const std::byte* ahead, int rows_ahead) {
  using V = Vec<T>;
  constexpr int kWidth = Vectors * V::kLanes;
  // With only twelve multiply-adds in a step, the loop's own instructions would count.
  constexpr int kUnrolled = kHasFusedMultiplyAdd && kTileVectors == 2 && Vectors == 2 ? 4 : 1;
  V sums[Rows][Vectors];
  unrolled<Rows * Vectors>([&](int i) { sums[i / Vectors][i % Vectors] = 0; });

  const T* a[Rows];
  unrolled<Rows>(
      [&](int row) { a[row] = opaque(matmul.a + matmul.depth + row * matmul.a_row_stride); });
  const T* b = matmul.b + first_col * matmul.b_depth;
  int64_t k = -matmul.depth;
  const auto steps_until = [&]<int Steps>(int64_t end) {
#pragma GCC unroll 1
    do {
      unrolled<Steps>([&](int i) {
        V panel[Vectors];
        unrolled<Vectors>([&](int v) { panel[v] = V::load(b + i * kWidth + v * V::kLanes); });
        unrolled<Rows>([&](int row) {
          const V scalar = (a[row] + k)[i];
          unrolled<Vectors>([&](int v) { accumulate(sums[row][v], scalar, panel[v]); });
        });
      });
      k = opaque(k + Steps), b += Steps * kWidth;
    } while (k != end);
  };
  if (const int64_t odd = -k % kPrefetchSpacing) steps_until.template operator()<1>(k + odd);
  while (k != 0) {
    for (int row = 0; row < rows_ahead; ++row) prefetch(ahead + row * matmul.prefetch.row_bytes);
    ahead += matmul.prefetch.bytes_per_step;
    steps_until.template operator()<kUnrolled>(k + kPrefetchSpacing);
  }

  const StripMatmul<T>& after = *opaque(&matmul);
  const int64_t c_stride = after.c_row_stride, addend_stride = after.addend.row_stride;
  T* c = after.c + first_col;
  const T* addend = after.addend.data;
  const auto store = [&](auto finish) {
    unrolled<Rows * Vectors>([&](int i) {
      const int col = i % Vectors * V::kLanes;
      finish(sums[i / Vectors][i % Vectors], col).store(c + col);
      if (col + V::kLanes < kWidth) return;
      c = opaque(c + c_stride);
      if (addend) addend += addend_stride;
    });
  };
  if (!addend) {
    store([](V sum, int) { return sum; });
  } else if (after.addend.one_per_row) {
    store([&](V sum, int) { return sum + *addend; });
  } else {
    addend += first_col;
    store([&](V sum, int col) { return sum + V::load(addend + col); });
  }
}

}  // namespace

template <class T>
void multiply_strip(const StripMatmul<T>& matmul, int rows, int64_t cols) {
  static constexpr auto kVariants = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{multiply_tile<T, I / kTileVectors + 1, I % kTileVectors + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
  const Prefetch& next = matmul.prefetch;
  const int share =
      next.rows > 0 && cols > 0 ? ceil_div(next.rows, ceil_div(cols, kPanelCols<T>)) : 0;
  int fetched = 0;
  for (int64_t col = 0; col < cols; col += kPanelCols<T>) {
    const int vectors = std::min<int64_t>(kTileVectors, (cols - col) / Vec<T>::kLanes);
    const int rows_ahead = std::min(share, next.rows - fetched);
    kVariants[(rows - 1) * kTileVectors + vectors - 1](
        matmul, col, next.first + fetched * next.row_bytes, rows_ahead);
    fetched += rows_ahead;
  }
}

template void multiply_strip(const StripMatmul<float>&, int, int64_t);
template void multiply_strip(const StripMatmul<double>&, int, int64_t);

}  // namespace rt::cpu::RT_ISA
