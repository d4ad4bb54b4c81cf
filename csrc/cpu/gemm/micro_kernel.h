// The register tile at the heart of matmuls, convolution and attention.
#pragma once

#include <cstddef>

#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

// Three quarters of the registers accumulate; the rest hold a row of B and a broadcast of A.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kVectorRegisters / 8;
template <class T>
inline constexpr int kPanelCols = kTileVectors * Vec<T>::kLanes;

// Hides where a value came from. Otherwise GCC works out all of a tile's addresses before the loop,
// and spills them.
template <class T>
RT_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Rows that a later tile will need. Each is prefetched `bytes_per_step` further for every
// kPrefetchSpacing of depth, so that weights arrive from memory behind the arithmetic.
inline constexpr int kPrefetchSpacing = 16;
struct Prefetch {
  const std::byte* first = nullptr;
  int64_t row_bytes = 0;
  int rows = 0;
  int bytes_per_step = 0;
};

// What is added to a tile's product: nothing, whole vectors, or one number for each row.
template <class T>
struct Addend {
  const T* data = nullptr;
  int64_t row_stride = 0;
  bool one_per_row = false;

  Addend at(int64_t row, int64_t col) const {
    return {data ? data + row * row_stride + (one_per_row ? 0 : col) : nullptr, row_stride,
            one_per_row};
  }
};

// C[rows][cols] = A[rows][depth] B[depth][cols] + addend, where `cols` is whole vectors.
// A is read in place. B is a sequence of panels as pack.h describes, and may be deeper than the
// product. The addend may be C itself.
template <class T>
struct StripMatmul {
  const T* a;
  int64_t a_row_stride;
  const T* b;
  int64_t b_depth, depth;
  T* c;
  int64_t c_row_stride;
  Addend<T> addend = {};
  Prefetch prefetch = {};  // The panels share these rows between them.
};

// For 1 to kTileRows rows, one register tile after another.
template <class T>
void multiply_strip(const StripMatmul<T>& matmul, int rows, int64_t cols);

}  // namespace rt::cpu::RT_ISA
