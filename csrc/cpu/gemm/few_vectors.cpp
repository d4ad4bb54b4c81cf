#include "cpu/gemm/few_vectors.h"

#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

template <class S>
using Matmul = FewVectorMatmul<Widened<S>>;

template <class S>
inline constexpr int kVectorsPerLine = std::max<int>(1, 64 / sizeof(S) / Vec<Widened<S>>::kLanes);

// Rows are contiguous: dot products, several rows at once. Those lie `spacing` rows apart, and the
// next call takes the row after each: the hardware fetches a few long runs faster than many short.
template <class S, int Rows, int Vectors>
[[gnu::flatten]] void dot_rows(const Matmul<S>& matmul, int64_t first, int64_t spacing) {
  using T = Widened<S>;
  using V = Vec<T>;
  constexpr int kLine = kVectorsPerLine<S> * V::kLanes;
  const int64_t row_stride = matmul.matrix.row_stride, depth = matmul.depth;
  const int64_t stride = row_stride * spacing;
  // Within an unbroken run, a prefetch only gets in the hardware's way.
  const bool has_gaps = row_stride != depth;
  const int64_t x_stride = matmul.x_stride;
  const S* const a = matmul.matrix.template as<S>() + first * row_stride;
  const T* const x = matmul.x;

  V sums[Rows][Vectors];
  unrolled<Rows * Vectors>([&](int i) { sums[i / Vectors][i % Vectors] = 0; });
  const auto step = [&](int64_t k) {
    V weights[Rows];
    unrolled<Rows>([&](int row) { weights[row] = load_widened(a + row * stride + k); });
    unrolled<Vectors>([&](int v) {
      const V values = V::load(x + v * x_stride + k);
      unrolled<Rows>([&](int row) { sums[row][v] = fma(weights[row], values, sums[row][v]); });
    });
  };
  int64_t k = 0;
  if constexpr (Rows * Vectors == 1) {
    // One sum alone would wait for itself at every step.
    V more[4] = {0, 0, 0, 0};
    for (; k + 4 * V::kLanes <= depth; k += 4 * V::kLanes) {
      unrolled<4>([&](int i) {
        more[i] = fma(load_widened(a + k + i * V::kLanes), V::load(x + k + i * V::kLanes), more[i]);
      });
    }
    sums[0][0] = (more[0] + more[1]) + (more[2] + more[3]);
  }
  for (; k + kLine <= depth; k += kLine) {
    if (has_gaps) unrolled<Rows>([&](int row) { prefetch(a + row * stride + row_stride + k); });
    unrolled<kVectorsPerLine<S>>([&](int i) { step(k + i * V::kLanes); });
  }
  for (; k + V::kLanes <= depth; k += V::kLanes) step(k);

  T* const out = matmul.out + first;
  unrolled<Rows * Vectors>([&](int i) {
    out[i % Vectors * matmul.out_stride + i / Vectors * spacing] =
        sum_lanes(sums[i / Vectors][i % Vectors]);
  });
  for (; k < depth; ++k) {
    for (int v = 0; v < Vectors; ++v) {
      for (int row = 0; row < Rows; ++row) {
        out[v * matmul.out_stride + row * spacing] += T(a[row * stride + k]) * x[v * x_stride + k];
      }
    }
  }
}

// Columns are contiguous: each is scaled and added to the output, which stays in the L1 cache.
template <class S, int Columns, int Vectors>
[[gnu::flatten]] void add_columns(const Matmul<S>& matmul, int64_t first) {
  using T = Widened<S>;
  using V = Vec<T>;
  const int64_t stride = matmul.matrix.col_stride, rows = matmul.rows;
  const int64_t out_stride = matmul.out_stride;
  const S* const a = matmul.matrix.template as<S>() + first * stride;
  T* const out = matmul.out;

  V factors[Vectors][Columns];
  unrolled<Vectors * Columns>([&](int i) {
    factors[i / Columns][i % Columns] =
        matmul.x[i / Columns * matmul.x_stride + first + i % Columns];
  });
  int64_t row = 0;
  for (; row + V::kLanes <= rows; row += V::kLanes) {
    V weights[Columns];
    unrolled<Columns>([&](int k) {
      prefetch(a + (Columns + k) * stride + row);
      weights[k] = load_widened(a + k * stride + row);
    });
    unrolled<Vectors>([&](int v) {
      V sum = weights[0] * factors[v][0];
      unrolled<Columns - 1>([&](int k) { sum = fma(weights[k + 1], factors[v][k + 1], sum); });
      (sum + V::load(out + v * out_stride + row)).store(out + v * out_stride + row);
    });
  }
  for (; row < rows; ++row) {
    for (int v = 0; v < Vectors; ++v) {
      T sum = 0;
      for (int k = 0; k < Columns; ++k) sum += T(a[k * stride + row]) * factors[v][k][0];
      out[v * out_stride + row] += sum;
    }
  }
}

template <class S, int Vectors>
void multiply(const Matmul<S>& matmul) {
  int64_t i = 0;
  if (matmul.matrix.col_stride == 1 && (matmul.depth > 1 || matmul.matrix.row_stride != 1)) {
    constexpr int kRows = Vectors <= 2 ? 4 : 3;  // Sums and weights fit 16 registers.
    const int64_t spacing = matmul.rows / kRows;
    for (; i < spacing; ++i) dot_rows<S, kRows, Vectors>(matmul, i, spacing);
    for (i *= kRows; i < matmul.rows; ++i) dot_rows<S, 1, Vectors>(matmul, i, 1);
  } else {
    constexpr int kColumns = 4;
    for (int v = 0; v < Vectors; ++v)
      std::fill_n(matmul.out + v * matmul.out_stride, matmul.rows, 0);
    for (; i + kColumns <= matmul.depth; i += kColumns)
      add_columns<S, kColumns, Vectors>(matmul, i);
    for (; i < matmul.depth; ++i) add_columns<S, 1, Vectors>(matmul, i);
  }
}

template <class S>
void multiply(const Matmul<S>& matmul) {
  static constexpr void (*kVariants[kFewVectors])(const Matmul<S>&) = {
      multiply<S, 1>, multiply<S, 2>, multiply<S, 3>, multiply<S, 4>};
  kVariants[matmul.vectors - 1](matmul);
}

}  // namespace

template <class T>
void multiply_few_vectors(const FewVectorMatmul<T>& matmul) {
  if constexpr (std::is_same_v<T, float>) {
    if (matmul.matrix.dtype == DType::BFloat16) return multiply<BFloat16>(matmul);
    if (matmul.matrix.dtype == DType::Float16) return multiply<Float16>(matmul);
  }
  multiply<T>(matmul);
}

template void multiply_few_vectors(const FewVectorMatmul<float>&);
template void multiply_few_vectors(const FewVectorMatmul<double>&);

}  // namespace rt::cpu::RT_ISA
