#include "cpu/gemm/indexed_kernel.h"

#include <algorithm>
#include <array>

#include "cpu/caches.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

using V = Vec<float>;

template <int Vectors>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const IndexedMatmul& matmul,
                                                   const IndexedRow* rows, float* c) {
  V sums[kTileRows][Vectors];
  unrolled<kTileRows * Vectors>([&](int i) { sums[i / Vectors][i % Vectors] = 0; });
  const float* a[kTileRows];
  unrolled<kTileRows>([&](int row) { a[row] = opaque(matmul.a + rows[row].a); });
  const float* b = matmul.b;
  const int64_t* const end = matmul.depth.data() + matmul.depth.size();
  int64_t k = -matmul.depth.size();
  do {
    V panel[Vectors];
    unrolled<Vectors>([&](int v) { panel[v] = V::load(b + v * V::kLanes); });
    const int64_t offset = end[k];
    unrolled<kTileRows>([&](int row) {
      const V scalar = a[row][offset];
      unrolled<Vectors>([&](int v) { accumulate(sums[row][v], scalar, panel[v]); });
    });
    b += Vectors * V::kLanes;
  } while (++k != 0);
  unrolled<kTileRows * Vectors>([&](int i) {
    float* const target = opaque(c + rows[i / Vectors].c) + i % Vectors * V::kLanes;
    (sums[i / Vectors][i % Vectors] + V::load(target)).store(target);
  });
}

}  // namespace

void multiply_indexed(const IndexedMatmul& matmul) {
  static constexpr auto kVariants = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{multiply_tile<I + 1>...};
  }(std::make_integer_sequence<int, kTileVectors>{});
  const int64_t width = matmul.width;
  const auto tile = kVariants[width / V::kLanes - 1];
  std::span<const IndexedRow> rows = matmul.rows;
  for (; rows.size() >= kTileRows; rows = rows.subspan(kTileRows))
    tile(matmul, rows.data(), matmul.c);
  if (rows.empty()) return;

  // A last tile that is too low repeats a row, and goes through a buffer.
  float sums[kTileRows * kPanelCols<float>];
  IndexedRow last[kTileRows];
  std::fill_n(sums, kTileRows * width, 0);
  for (size_t i = 0; i < kTileRows; ++i) last[i] = {rows[i % rows.size()].a, int64_t(i) * width};
  tile(matmul, last, sums);
  for (size_t i = 0; i < rows.size(); ++i) {
    float* const target = matmul.c + rows[i].c;
    for (int64_t col = 0; col < width; col += V::kLanes)
      (V::load(sums + i * width + col) + V::load(target + col)).store(target + col);
  }
}

int64_t cached_depth(int64_t width) {
  return std::clamp<int64_t>(caches().l1_bytes * 2 / 3 / (width * sizeof(float)), 64, 512);
}

}  // namespace rt::cpu::RT_ISA
