// A register tile that finds each element of A through two tables of offsets. So A can be the
// patches of images in any layout, with any stride and dilation, and is never copied.
#pragma once

#include <span>

#include "cpu/gemm/micro_kernel.h"

namespace rt::cpu::RT_ISA {

// Where a row starts in A and in C.
struct IndexedRow {
  int64_t a, c;
};

// C[rows][width] += A[rows][depth] B[depth][width], for a dense B of 1 to kTileVectors vectors.
struct IndexedMatmul {
  const float* a;
  std::span<const IndexedRow> rows;
  std::span<const int64_t> depth;  // Offsets from the start of a row of A. At least one.
  const float* b;
  int64_t width;
  float* c;
};

void multiply_indexed(const IndexedMatmul& matmul);

// The depth up to which B stays in the L1 cache.
int64_t cached_depth(int64_t width);

}  // namespace rt::cpu::RT_ISA
