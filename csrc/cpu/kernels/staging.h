#pragma once

#include "common/copy_of.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"
#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

inline Dims channels_last_strides(const Dims& shape) { return dense_strides(shape, {1, 3, 2, 0}); }

inline Tensor contiguous_copy(const Tensor& tensor) {
  return copy_of(tensor, contiguous_strides(tensor.shape()), tensor.dtype());
}

// A vector of biases as an array of T that can be read in whole vectors. Null if there is none.
template <class T>
class BiasArray {
 public:
  explicit BiasArray(const Tensor* bias) : copy_(bias ? bias->numel() + Vec<T>::kLanes : 0) {
    if (!bias) return;
    const int64_t count = bias->numel();
    const Tile source = Tile::of(*bias, 0, 0, bias->stride(0));
    if (source.has_rows_of<T>() && count % Vec<T>::kLanes == 0) {
      data_ = source.as<T>();
    } else {
      Vec<T>(0).store(copy_.data() + count);
      copy_tile(Tile::of(data_ = copy_.data()), source, 1, count);
    }
  }

  const T* data() const { return data_; }

 private:
  const Scratch<T> copy_;
  const T* data_ = nullptr;
};

}  // namespace rt::cpu::RT_ISA
