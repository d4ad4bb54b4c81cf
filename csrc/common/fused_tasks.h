// The tasks that only graphs launch. No output overlaps an input unless a task says so.
#pragma once

#include "common/kernels.h"
#include "common/program.h"

namespace rt {

// The inputs broadcast to `shape`, which has at least one dimension, and are converted to
// `compute`: float32 or float64. An output has that shape, or else a last dimension of 1 if its
// value is one for each row, as are reductions and inputs whose last dimension is 1.
struct RowProgramTask {
  const Tensor& out;  // The first of the outputs.
  std::span<const Tensor> outputs, inputs;
  const Program& program;
  Dims shape;
  DType compute;
};

// out = activation((sum + inner_bias) * scale + bias + residual). Any of the five may be null.
struct Epilogue {
  const Tensor *bias, *scale;          // Float vectors, with one value for each column or filter.
  const Tensor* residual;              // Of the output's shape.
  const Program* activation;           // Elementwise, with one input and one output.
  const Tensor* inner_bias = nullptr;  // Like the bias. Null unless there is a scale.
};

// out[m, n] = epilogue(a[m, k] @ b[k, n]), with k > 0.
struct FusedMatmulTask {
  const Tensor& out;
  const Tensor& a;
  const Tensor& b;
  Epilogue epilogue;
};

// `convolution` writes to `out`, and has no bias of its own.
struct FusedConvolutionTask {
  const Tensor& out;
  ConvolutionTask convolution;
  Epilogue epilogue;
};

// A packed matrix [k, n] is a contiguous float32 [panels, k, kPackedCols], padded with zeros: a
// panel's row is one cache line, whatever the instruction set. In the tasks that take one, all
// tensors are float32, the epilogue has no scale, and its residual may be `out` itself.
inline constexpr int kPackedCols = 16;

// out[m, n] = epilogue(a[m, k] @ packed), with k > 0.
struct PackedMatmulTask {
  const Tensor& out;
  const Tensor& a;
  const Tensor& packed;
  Epilogue epilogue;
};

// `out` and the input are [batch, channels, height, width], best channels-last. The filters are
// one packed matrix for each group: [groups, panels, height, width, channels, kPackedCols]. Or
// they are 3x3, with one group, stride and dilation, and transformed as common/winograd.h
// describes: [points + 9, panels, channels, kPackedCols] is one packed matrix for each point, and
// then the filters as they are packed without the transform.
struct PackedConvolutionTask {
  const Tensor& out;
  const Tensor& input;
  const Tensor& packed;
  AxisPair stride, padding, dilation;
  Epilogue epilogue;
};

}  // namespace rt
