// torch's rules for the dtype of a result.
#pragma once

#include "common/kernels.h"

namespace rt::ops {

DType promote(DType a, DType b);

// Tensors with dimensions outrank those without, which outrank numbers. A lower rank counts only
// if it is of a higher kind: bool, integer, float.
DType common_dtype(std::span<const Operand> operands, DType default_float);

// Whether an in-place operation may store `from` in `to`.
bool can_store(DType from, DType to);

// Whether `number` lies in the range of `dtype`. Infinities and NaN lie in every float's.
bool fits(Scalar number, DType dtype);

// Throws unless every non-null tensor has the first one's dtype.
void require_same_dtype(std::initializer_list<const Tensor*> tensors);

}  // namespace rt::ops
