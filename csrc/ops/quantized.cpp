// Operations on the packed matrices of common/quantized.h. torch has none of these.
#include "common/quantized.h"

#include "ops/epilogue.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace rt::ops {
namespace {

using namespace quantized;

DType checked_float(DType dtype) {
  require(widened(dtype) == DType::Float32, "the dtype is not float32, bfloat16 or float16");
  return dtype;
}

const Tensor& checked_matrix(const Tensor& packed, int64_t rows, int64_t cols) {
  require(packed.dtype() == DType::UInt8 && packed.rank() == 3 && packed.is_contiguous() &&
              (packed.size(2) == sizeof(Int8Block) || packed.size(2) == sizeof(Int4Block)) &&
              reinterpret_cast<uintptr_t>(packed.bytes()) % alignof(Int8Block) == 0,
          "the weight is not a packed matrix");
  require(rows > 0 && cols > 0 && packed.size(0) == panel_count(rows) &&
              packed.size(1) == block_count(cols),
          "the packed matrix has another shape");
  return packed;
}

Result quantize_rows(const Call& call) {
  const Tensor& weight = call.tensor(0);
  const int64_t bits = call.integer(1);
  require(weight.rank() == 2 && weight.numel() > 0, "the weight is not a matrix, or is empty");
  require(bits == 8 || bits == 4, "the width is not 8 or 4 bits");
  checked_float(weight.dtype());
  const int64_t block_bytes = bits == 8 ? sizeof(Int8Block) : sizeof(Int4Block);
  const Dims shape{panel_count(weight.size(0)), block_count(weight.size(1)), block_bytes};
  Tensor out = Tensor::empty(weight.device(), shape, DType::UInt8);
  launch(QuantizeTask{out, weight});
  return out;
}

Result dequantize_rows(const Call& call) {
  const int64_t rows = call.integer(1), cols = call.integer(2);
  const Tensor& packed = checked_matrix(call.tensor(0), rows, cols);
  Tensor out = Tensor::empty(packed.device(), {rows, cols}, checked_float(call.get<DType>(3)));
  launch(DequantizeTask{out, packed, nullptr, rows});
  return out;
}

Result quantized_embedding(const Call& call) {
  const Tensor& given = call.tensor(0);
  const int64_t rows = call.integer(2), cols = call.integer(3), count = given.numel();
  const Tensor& packed = checked_matrix(call.tensor(1), rows, cols);
  require(given.dtype() == DType::Int64 || given.dtype() == DType::Int32,
          "the index is not an integer");
  require_supported(given.rank() < kMaxRank, "more than 8 dimensions");
  Dims shape = given.shape();
  shape.push_back(cols);
  Tensor out = Tensor::empty(packed.device(), shape, checked_float(call.get<DType>(4)));
  if (count == 0) return out;
  const Tensor index = as_contiguous(as_dtype(given, DType::Int64)).view({count});
  launch(DequantizeTask{out.view({count, cols}), packed, &index, rows});
  return out;
}

// The packed matrix records neither its exact width nor a dtype: a caller may have both checked.
Result quantized_linear(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor* given_bias = call.get_if<Tensor>(3);
  require(input.rank() > 0, "a matmul of 0-d tensors");
  const int64_t rows = call.integer(2), cols = input.size(-1);
  const Tensor& packed = checked_matrix(call.tensor(1), rows, cols);
  require_supported(
      !call.has(4) || (cols == call.integer(4) && input.dtype() == call.get<DType>(5)),
      "the input's width or dtype is not the weight's");
  require_same_dtype({&input, given_bias});
  require(!given_bias || given_bias->shape() == Dims{rows}, "the bias is not a matching vector");
  Dims shape = input.shape();
  shape[input.rank() - 1] = rows;
  Tensor out = Tensor::empty(packed.device(), shape, checked_float(input.dtype()));
  const int64_t count = input.numel() / cols;
  if (count == 0) return out;
  const Tensor bias = given_bias ? as_contiguous(*given_bias) : Tensor();
  launch(QuantizedMatmulTask{out.view({count, rows}), reshape(input, {count, cols}), packed,
                             given_bias ? &bias : nullptr});
  return out;
}

// Several layers that read one input, with their results side by side.
Result fused_quantized_linear(const Call& call) {
  const Tensor& input = call.tensor(0);
  const auto& matrices = call.get<std::vector<Tensor>>(1);
  const Dims& widths = call.get<Dims>(2);
  const auto* biases = call.get_if<std::vector<Tensor>>(3);
  require(input.rank() > 0, "a matmul of 0-d tensors");
  require(!widths.empty() && std::ssize(matrices) == widths.size() &&
              (!biases || biases->size() == matrices.size()),
          "the matrices, widths and biases differ in number");
  checked_float(input.dtype());
  QuantizedLayer layers[kMaxRank];
  int64_t total = 0;
  for (int i = 0; i < widths.size(); total += widths[i++]) {
    const Tensor* bias = biases ? &(*biases)[i] : nullptr;
    require_same_dtype({&input, bias});
    require(!bias || bias->shape() == Dims{widths[i]}, "the bias is not a matching vector");
    layers[i] = {&checked_matrix(matrices[i], widths[i], input.size(-1)), bias, widths[i]};
  }
  return linear_with(call, total, input.size(-1), {call, -1, -1, 4, 5}, -1,
                     [&](const Tensor& out, const Tensor& a, const Epilogue& epilogue) {
                       launch(FusedQuantizedMatmulTask{out, a, std::span(layers, widths.size()),
                                                       epilogue.residual, epilogue.activation});
                     });
}

}  // namespace

OpList quantized_ops() {
  // clang-format off
  return {
    {"quantize_rows", kFloats, "weight: tensor, bits: int", quantize_rows},
    {"dequantize_rows", kAnyDType, "packed: tensor, rows: int, cols: int, dtype: dtype", dequantize_rows},
    {"quantized_embedding", kAnyDType, "input: tensor, packed: tensor, rows: int, cols: int, dtype: dtype", quantized_embedding},
    {"quantized_linear", kAnyDType, "input: tensor, packed: tensor, rows: int, bias: tensor|none = None, cols: int|none = None, dtype: dtype|none = None", quantized_linear},
    {"fused_quantized_linear", kAnyDType, "input: tensor, packed: tensors, rows: ints, biases: tensors|none = None, residual: tensor|none = None, activation: str|none = None", fused_quantized_linear},
  };
  // clang-format on
}

}  // namespace rt::ops
