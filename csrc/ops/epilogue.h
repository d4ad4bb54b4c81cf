// What the operations for graphs share: their destination, and the arguments of an epilogue.
#pragma once

#include "common/fused_tasks.h"
#include "ops/op.h"

namespace rt::ops {

// The call's destination, or else a new tensor. Of the arguments, only number `may_be_output` may
// be that destination.
Tensor graph_output(const Call& call, const Dims& shape, const Dims& strides, DType dtype,
                    int may_be_output = -1);

// Checks and holds the arguments of an epilogue, given by their numbers; -1 for none.
class EpilogueArguments {
 public:
  EpilogueArguments(const Call& call, int bias, int scale, int residual, int activation,
                    int inner_bias = -1);

  // For an output of `shape`, which the task sees as `viewed`.
  Epilogue over(const Dims& shape, const Dims& viewed);

 private:
  const Tensor *bias_, *scale_, *inner_bias_;
  Tensor residual_;
  std::shared_ptr<const Program> activation_;
};

// Runs `matmul(out, a, epilogue)` on the call's first argument as one matrix of rows.
using Matmul = std::function<void(const Tensor& out, const Tensor& a, const Epilogue&)>;
Tensor linear_with(const Call& call, int64_t features, int64_t depth, EpilogueArguments epilogue,
                   int may_be_output, const Matmul& matmul);

// The shape of a convolution's result. The input is [batch, channels, height, width].
Dims convolved_shape(const Tensor& input, int64_t filters, AxisPair taps, AxisPair stride,
                     AxisPair padding, AxisPair dilation);

}  // namespace rt::ops
