// Many matmuls too small to fill a vector. Each lane works on a matmul of its own.
#pragma once

#include "cpu/gemm/micro_kernel.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

// Matrices that lie `step` elements apart.
struct MatrixSeries {
  Tile first;
  int64_t step;
};

template <class T>
struct SmallMatmuls {
  // The elements of one matmul's three matrices, and the matmuls that are staged together.
  static constexpr int64_t kMostElements = 192, kAtOnce = 32;

  MatrixSeries out, a, b;
  Addend<T> bias;
  int64_t rows, cols, depth;
};

template <class T>
void multiply_small_matrices(const SmallMatmuls<T>& matmuls, int64_t begin, int64_t end);

}  // namespace rt::cpu::RT_ISA
