#include "cpu/gemm/packed_kernel.h"

#include <array>

#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

using V = Vec<float>;

template <int Rows, int Lines>
RT_INLINE void prefetch_rows(const float* row, int64_t stride) {
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i, row = opaque(row + stride)) {
#pragma GCC unroll 4
    for (int line = 0; line < Lines; ++line) prefetch(row + line * kPackedCols);
  }
}

template <int Rows, int Vectors, int Lines>
[[gnu::flatten]] void multiply(const PackedTile& tile) {
  constexpr int kPanels = ceil_div(Vectors * V::kLanes, kPackedCols);
  // With only twelve multiply-adds in a step, the loop's own instructions would count.
  constexpr bool kUnrolled = kHasFusedMultiplyAdd && kTileVectors == 2 && Vectors == 2;
  V sums[Rows][Vectors];
  unrolled<Rows * Vectors>([&](int i) {
    sums[i / Vectors][i % Vectors] = V::load(tile.bias + i % Vectors * V::kLanes);
  });
  prefetch_rows<Rows, kPanels>(tile.c, tile.c_stride);
  if (tile.addend) prefetch_rows<Rows, kPanels>(tile.addend, tile.addend_stride);

  const float* b = tile.b;
  Lookahead next_a = tile.next_a, next_b = tile.next_b;
  const int64_t panel_stride = tile.panel_stride;
  const Run* next_run = tile.runs.data();
  do {
    const Run run = *next_run;
    const float* a[Rows];
    unrolled<Rows>([&](int row) { a[row] = tile.a[row] + run.offset + run.length; });
    int64_t k = -run.length;
    const auto step = [&](int i) {
      V weights[Vectors];
      unrolled<Vectors>([&](int v) {
        const int col = v * V::kLanes;
        weights[v] =
            V::load(b + col / kPackedCols * panel_stride + (i * kPackedCols + col % kPackedCols));
      });
      unrolled<Rows>([&](int row) {
        const V x = (a[row] + k)[i];
        unrolled<Vectors>([&](int v) { accumulate(sums[row][v], x, weights[v]); });
      });
    };
    const auto prefetch_line = [&](int line) {
      unrolled<kPanels>([&](int panel) {
        prefetch(next_b.first + panel * panel_stride * sizeof(float) + line * 64);
      });
    };
    const auto steps_until = [&](int64_t end) {
#pragma GCC unroll 1
      for (; k != end; ++k, b += kPackedCols) step(0);
    };
    steps_until(-(run.length / kStepsPerTurn * kStepsPerTurn));
#pragma GCC unroll 1
    while (k != 0) {
      if constexpr (kUnrolled) {
        unrolled<kStepsPerTurn>([&](int i) {
          if (i % 3 == 0 && i / 3 < Lines) prefetch_line(i / 3);
          step(i);
        });
        k = opaque(k);  // One index for all rows: GCC would rather step a pointer for each.
        k += kStepsPerTurn, b += kStepsPerTurn * kPackedCols;
      } else {
        unrolled<Lines>(prefetch_line);
        steps_until(k + kStepsPerTurn);
      }
      prefetch(next_a.first);
      next_a.first += next_a.step;
      next_b.first += next_b.step;
    }
  } while (++next_run != tile.runs.data() + tile.runs.size());

  const PackedTile& after = *opaque(&tile);
  if (const float* addend = after.addend) {
    unrolled<Rows * Vectors>([&](int i) {
      V& sum = sums[i / Vectors][i % Vectors];
      sum = sum + V::load(addend + i % Vectors * V::kLanes);
      if ((i + 1) % Vectors == 0) addend = opaque(addend + after.addend_stride);
    });
  }
  auto store = [&, c = after.c, stride = after.c_stride](auto finish) mutable {
    unrolled<Rows * Vectors>([&](int i) {
      finish(sums[i / Vectors][i % Vectors]).store(c + i % Vectors * V::kLanes);
      if ((i + 1) % Vectors == 0) c = opaque(c + stride);
    });
  };
  after.relu ? store([](V sum) { return max(V(0), sum); }) : store([](V sum) { return sum; });
}

}  // namespace

PackedKernel packed_kernel(int rows, int vectors, int64_t prefetch_step) {
  // A turn prefetches three lines of a panel, which lets three tiles fetch all of it between them.
  // Prefetches are not free: where there are many tiles, and so high ones, one line is enough.
  if (prefetch_step <= 64 && vectors == kTileVectors && rows >= kTileRows - 1) {
    return rows == kTileRows ? multiply<kTileRows, kTileVectors, 1>
                             : multiply<kTileRows - 1, kTileVectors, 1>;
  }
  static constexpr auto kVariants = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{multiply<I / kTileVectors + 1, I % kTileVectors + 1, 3>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
  return kVariants[(rows - 1) * kTileVectors + vectors - 1];
}

}  // namespace rt::cpu::RT_ISA
