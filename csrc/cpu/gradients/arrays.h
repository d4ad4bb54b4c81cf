#pragma once

#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {

// Runs of a contiguous tensor's elements as arrays of T, one at a time. Another dtype is converted
// through a buffer.
template <class T>
class Arrays {
 public:
  Arrays(const Tensor& tensor, int64_t longest)
      : all_(Tile::of(tensor, 0, 0, 1)), buffer_(all_.has_rows_of<T>() ? 0 : longest) {}

  const T* read(int64_t first, int64_t count) const {
    return row_of(all_.moved(first), count, buffer_.data());
  }

  // Has `fill` fill an array.
  template <class Fill>
  void write(int64_t first, int64_t count, const Fill& fill) const {
    const bool in_place = all_.has_rows_of<T>();
    fill(in_place ? all_.as<T>() + first : buffer_.data());
    if (!in_place) copy_tile(all_.moved(first), Tile::of(buffer_.data()), 1, count);
  }

 private:
  const Tile all_;
  const Scratch<T> buffer_;
};

}  // namespace rt::cpu::RT_ISA
