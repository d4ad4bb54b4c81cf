// Kernels compute on dense blocks of one type. copy_tile is how every other layout and dtype gets
// into and out of such a block, which spares the kernels a variant for each.
#pragma once

#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_ISA {

// A strided matrix without its size. Strides count elements.
struct Tile {
  std::byte* data;
  DType dtype;
  int64_t row_stride, col_stride;

  template <class T>
  static Tile of(const T* data, int64_t row_stride = 0, int64_t col_stride = 1) {
    return {reinterpret_cast<std::byte*>(const_cast<T*>(data)), lane_dtype<T>, row_stride,
            col_stride};
  }
  static Tile of(const Tensor& tensor, int64_t offset, int64_t row_stride, int64_t col_stride) {
    return {tensor.bytes() + offset * size_of(tensor.dtype()), tensor.dtype(), row_stride,
            col_stride};
  }
  // The last two dimensions.
  static Tile matrix(const Tensor& tensor, int64_t offset = 0) {
    return of(tensor, offset, tensor.stride(-2), tensor.stride(-1));
  }

  Tile moved(int64_t elements) const {
    return {data + elements * size_of(dtype), dtype, row_stride, col_stride};
  }
  Tile at(int64_t row, int64_t col) const { return moved(row * row_stride + col * col_stride); }
  Tile transposed() const { return {data, dtype, col_stride, row_stride}; }

  // Whether its rows can be read in place as arrays of T.
  template <class T>
  bool has_rows_of() const {
    return dtype == lane_dtype<T> && col_stride == 1;
  }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

// Copies and converts. The tiles do not overlap; the source's strides may be 0.
void copy_tile(Tile target, Tile source, int64_t rows, int64_t cols);

// `source` itself if it has rows of T, and otherwise a dense copy of it in `buffer`.
template <class T>
Tile rows_of(const Tile& source, int64_t rows, int64_t cols, T* buffer) {
  if (source.has_rows_of<T>()) return source;
  const Tile copy = Tile::of(buffer, cols);
  copy_tile(copy, source, rows, cols);
  return copy;
}

template <class T>
const T* row_of(const Tile& source, int64_t count, T* buffer) {
  return rows_of(source, 1, count, buffer).template as<T>();
}

}  // namespace rt::cpu::RT_ISA
