#pragma once

#include "common/kernels.h"

namespace rt {

// A copy of a whole tensor, in another layout or dtype.
inline Tensor copy_of(const Tensor& tensor, const Dims& strides, DType dtype) {
  Tensor copy = Tensor::empty(tensor.device(), tensor.shape(), strides, dtype);
  launch(CopyTask{copy, tensor});
  return copy;
}

}  // namespace rt
