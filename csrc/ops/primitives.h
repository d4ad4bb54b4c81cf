// The steps that operations are composed of.
#pragma once

#include "common/copy_of.h"
#include "ops/value.h"

namespace rt::ops {

// These three return the tensor itself, or a view, when they can.
Tensor as_dtype(const Tensor& tensor, DType dtype);
Tensor as_contiguous(const Tensor& tensor, MemoryFormat format = MemoryFormat::Contiguous);
Tensor reshape(const Tensor& tensor, const Dims& shape);

// [the dimensions before `dim`, `dim`, those after]; a 0-d tensor counts as having one dimension.
Dims shape_around(const Dims& shape, int64_t dim);

// Stores op(inputs) in `out`, computed in its dtype or the float32 that it widens to.
void apply_into(const Tensor& out, ElementwiseOp op, std::initializer_list<Operand> inputs);

// op(inputs) as a new tensor, with torch's broadcasting, promotion and strides.
Tensor apply(ElementwiseOp op, std::initializer_list<Operand> inputs);

// Whether every element of a bool tensor is true.
bool all_true(const Tensor& flags);

// The number in a tensor without dimensions, read by the host.
Scalar item(const Tensor& tensor);

// The elements of an int32 or int64 tensor, read by the host.
std::vector<int64_t> integers_in(const Tensor& tensor);

}  // namespace rt::ops
