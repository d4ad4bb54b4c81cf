// A matrix times a few vectors. Memory bandwidth is the limit, so the matrix is read exactly once,
// in place, in whichever orientation and dtype it is stored.
#pragma once

#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

inline constexpr int kFewVectors = 4;

// out[v][row] = sum over k of matrix[row][k] * x[v][k]
template <class T>
struct FewVectorMatmul {
  Tile matrix;  // Of T or a type that widens to it. One of its strides is 1.
  int64_t rows, depth;
  const T* x;
  int64_t x_stride;
  int vectors;  // 1 to kFewVectors
  T* out;
  int64_t out_stride;
};

template <class T>
void multiply_few_vectors(const FewVectorMatmul<T>& matmul);

}  // namespace rt::cpu::RT_ISA
