// The tasks on quantized weights. Their float tensors are float32, bfloat16 or float16.
#pragma once

#include "common/kernels.h"
#include "common/quantized.h"

namespace rt {

struct Program;

// A matrix as common/quantized.h lays it out.
struct PackedMatrix {
  const Tensor* packed;
  const quantized::Format* format;

  quantized::Matrix matrix() const {
    return {reinterpret_cast<const uint32_t*>(packed->bytes()), packed->shape()[1], *format};
  }
};

// Fills every byte of the packed `out` from a finite [rows, cols] weight. The format is kInt8 or
// kInt4.
struct QuantizeTask {
  const Tensor& out;
  const quantized::Format& format;
  const Tensor& weight;
  // Null, or what an error costs in each column: positive, and within a few powers of ten of 1.
  const float* importance = nullptr;
  // Null, or for kInt4 the columns in the order of their turns to be rounded, with those of a block
  // together. Turn j aims at its weight plus feedback[j * cols + i] times the error of each turn
  // i < j. `importance` is then by turn too.
  const int64_t* order = nullptr;
  const float* feedback = nullptr;
};

// Row i of the contiguous [n, cols] `out` is row index[i] of the matrix, or row i if the index is
// null. The index is a contiguous int64 [n]. One outside [0, rows) is an InvalidArgument.
struct DequantizeTask {
  const Tensor& out;
  PackedMatrix weight;
  const Tensor* index;
  int64_t rows;
};

// out[m, rows] = input[m, cols] @ transpose(weight) + bias, with cols > 0. `out` is contiguous, and
// the bias is null or a contiguous [rows]. A device may round the input, as the CPU does.
struct QuantizedMatmulTask {
  const Tensor& out;
  const Tensor& input;
  PackedMatrix weight;
  const Tensor* bias;
  // Only on the CPU: out[m, cols] = input[m, rows] @ weight, with no bias and no rounding.
  bool backward = false;
};

// A weight with `width` rows, and null or a vector to add.
struct QuantizedLayer {
  PackedMatrix weight;
  const Tensor* bias;
  int64_t width;
};

// out = activation(products + residual), where the layers' products with `input` lie side by side.
// There are at most kMaxRank. Otherwise as QuantizedMatmulTask. The residual and the activation are
// an Epilogue's. If it is gated, there are two layers of the width of `out` and no residual, and
// out = activation(first product) * second product.
struct FusedQuantizedMatmulTask {
  const Tensor& out;
  const Tensor& input;
  std::span<const QuantizedLayer> layers;
  const Tensor* residual;
  const Program* activation;
  bool gated = false;
};

}  // namespace rt
