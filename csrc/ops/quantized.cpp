// Operations on the packed matrices of common/quantized.h. torch has none of these.
#include <numeric>

#include "common/quantized_tasks.h"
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

const Format& checked_format(int64_t number) {
  require(number >= 0 && number < std::ssize(kFormats), "there is no format with this number");
  return kFormats[number];
}

PackedMatrix checked_matrix(const Tensor& packed, int64_t number, int64_t rows, int64_t cols) {
  const Format& format = checked_format(number);
  require(packed.dtype() == DType::UInt8 && packed.rank() == 3 && packed.is_contiguous() &&
              packed.size(2) == format.block_bytes() &&
              reinterpret_cast<uintptr_t>(packed.bytes()) % alignof(uint32_t) == 0,
          "the weight is not a packed matrix");
  require(rows > 0 && cols > 0 && packed.size(0) == panel_count(rows) &&
              packed.size(1) == block_count(cols),
          "the packed matrix has another shape");
  return {&packed, &format};
}

// The elements of an optional argument.
template <class T>
const T* elements(const Tensor* tensor, DType dtype, const Dims& shape) {
  if (!tensor) return nullptr;
  require(tensor->dtype() == dtype && tensor->shape() == shape && tensor->is_contiguous(),
          "the importance, order or feedback does not match the weight");
  return reinterpret_cast<const T*>(tensor->bytes());
}

Result quantize_rows(const Call& call) {
  const Tensor& weight = call.tensor(0);
  const Format& format = checked_format(call.integer(1));
  require(weight.rank() == 2 && weight.numel() > 0, "the weight is not a matrix, or is empty");
  require(&format == &kInt8 || &format == &kInt4, "the quantizer does not make this format");
  checked_float(weight.dtype());
  const int64_t cols = weight.size(1);
  const auto* importance = elements<float>(call.get_if<Tensor>(2), DType::Float32, {cols});
  const auto* order = elements<int64_t>(call.get_if<Tensor>(3), DType::Int64, {cols});
  const auto* feedback = elements<float>(call.get_if<Tensor>(4), DType::Float32, {cols, cols});
  if (order || feedback) {
    require(importance && order && feedback && &format == &kInt4,
            "error feedback needs int4, the importance and an order");
    require(std::all_of(order, order + cols, [&](int64_t col) { return col >= 0 && col < cols; }),
            "the order names a column that the weight lacks");
  }
  const Dims shape{panel_count(weight.size(0)), block_count(cols), format.block_bytes()};
  Tensor out = Tensor::empty(weight.device(), shape, DType::UInt8);
  launch(QuantizeTask{out, format, weight, importance, order, feedback});
  return out;
}

Result dequantize_rows(const Call& call) {
  const int64_t rows = call.integer(2), cols = call.integer(3);
  const PackedMatrix weight = checked_matrix(call.tensor(0), call.integer(1), rows, cols);
  Tensor out =
      Tensor::empty(weight.packed->device(), {rows, cols}, checked_float(call.get<DType>(4)));
  launch(DequantizeTask{out, weight, nullptr, rows});
  return out;
}

Result quantized_embedding(const Call& call) {
  const Tensor& given = call.tensor(0);
  const int64_t rows = call.integer(3), cols = call.integer(4), count = given.numel();
  const PackedMatrix weight = checked_matrix(call.tensor(1), call.integer(2), rows, cols);
  require(given.dtype() == DType::Int64 || given.dtype() == DType::Int32,
          "the index is not an integer");
  require_supported(given.rank() < kMaxRank, "more than 8 dimensions");
  Dims shape = given.shape();
  shape.push_back(cols);
  Tensor out = Tensor::empty(weight.packed->device(), shape, checked_float(call.get<DType>(5)));
  if (count == 0) return out;
  const Tensor index = as_contiguous(as_dtype(given, DType::Int64)).view({count});
  launch(DequantizeTask{out.view({count, cols}), weight, &index, rows});
  return out;
}

// The packed matrix records neither its exact width nor a dtype: a caller may have both checked.
Result quantized_linear(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor* given_bias = call.get_if<Tensor>(4);
  require(input.rank() > 0, "a matmul of 0-d tensors");
  const int64_t rows = call.integer(3), cols = input.size(-1);
  const PackedMatrix weight = checked_matrix(call.tensor(1), call.integer(2), rows, cols);
  require_supported(
      !call.has(5) || (cols == call.integer(5) && input.dtype() == call.get<DType>(6)),
      "the input's width or dtype is not the weight's");
  require_same_dtype({&input, given_bias});
  require(!given_bias || given_bias->shape() == Dims{rows}, "the bias is not a matching vector");
  Dims shape = input.shape();
  shape[input.rank() - 1] = rows;
  Tensor out = Tensor::empty(weight.packed->device(), shape, checked_float(input.dtype()));
  const int64_t count = input.numel() / cols;
  if (count == 0) return out;
  const Tensor bias = given_bias ? as_contiguous(*given_bias) : Tensor();
  launch(QuantizedMatmulTask{out.view({count, rows}), reshape(input, {count, cols}), weight,
                             given_bias ? &bias : nullptr});
  return out;
}

// The gradient of its input.
Result quantized_linear_backward(const Call& call) {
  const Tensor& grad = call.tensor(0);
  require(grad.rank() > 0, "a matmul of 0-d tensors");
  const int64_t rows = grad.size(-1), cols = call.integer(3);
  const PackedMatrix weight = checked_matrix(call.tensor(1), call.integer(2), rows, cols);
  Dims shape = grad.shape();
  shape.back() = cols;
  Tensor out = Tensor::empty(weight.packed->device(), shape, checked_float(grad.dtype()));
  const int64_t count = grad.numel() / rows;
  if (count == 0) return out;
  launch(QuantizedMatmulTask{out.view({count, cols}), reshape(grad, {count, rows}), weight, nullptr,
                             true});
  return out;
}

// Packed matrices of one shape, stacked along a first dimension.
class Experts {
 public:
  Experts(const Tensor& packed, int64_t format, int64_t rows, int64_t cols)
      : packed_(packed), rows_(rows), cols_(cols) {
    require(packed.rank() == 4 && packed.size(0) > 0, "the weight is not a packed stack");
    format_ = checked_matrix(packed.select(0, 0), format, rows, cols).format;
  }

  // Each takes the rows up to its offset. Any after the last are zeros.
  void multiply_groups(const Tensor& out, const Tensor& input,
                       std::span<const int64_t> ends) const {
    int64_t first = 0, expert = 0;
    for (const int64_t end : ends) {
      require(first <= end && end <= input.size(0), "the offsets do not divide the rows");
      if (first < end) {
        const Tensor matrix = packed_.select(0, expert);
        launch(QuantizedMatmulTask{out.narrow(0, first, end - first),
                                   input.narrow(0, first, end - first),
                                   {&matrix, format_},
                                   nullptr});
      }
      first = end, ++expert;
    }
    if (first < out.size(0)) launch(CopyTask{out.narrow(0, first, out.size(0) - first), 0.0});
  }

  // out[i] = input[i] times expert chosen[i]. An expert that is chosen often is still read once.
  void multiply_batch(const Tensor& out, const Tensor& input, std::vector<int64_t> chosen) const {
    const int64_t count = packed_.size(0), batch = input.size(0), height = input.size(1);
    std::vector<int64_t> ends(count), order(batch);
    for (int64_t& expert : chosen) {
      require(-count <= expert && expert < count, "an index is out of range");
      ends[expert += expert < 0 ? count : 0] += height;
    }
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    const auto multiply = [&](const Tensor& to, const Tensor& from) {
      multiply_groups(to.view({batch * height, rows_}), reshape(from, {batch * height, cols_}),
                      ends);
    };
    if (std::ranges::is_sorted(chosen)) return multiply(out, input);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t i) { return chosen[i]; });
    const Tensor sorted = Tensor::empty(out.device(), input.shape(), out.dtype());
    const Tensor products = Tensor::empty(out.device(), out.shape(), out.dtype());
    for (int64_t i = 0; i < batch; ++i)
      launch(CopyTask{sorted.select(0, i), input.select(0, order[i])});
    multiply(products, sorted);
    for (int64_t i = 0; i < batch; ++i)
      launch(CopyTask{out.select(0, order[i]), products.select(0, i)});
  }

 private:
  const Tensor& packed_;
  const int64_t rows_, cols_;
  const Format* format_;
};

// With `offs` it is grouped_mm. Otherwise it is bmm, by the `chosen` experts or else by all.
Result quantized_experts(const Call& call) {
  const Tensor &input = call.tensor(0), &packed = call.tensor(1);
  const Tensor *offsets = call.get_if<Tensor>(4), *chosen = call.get_if<Tensor>(5);
  require(input.rank() == (offsets ? 2 : 3) && !(offsets && chosen), "the input has another rank");
  const Experts experts(packed, call.integer(2), call.integer(3), input.size(-1));
  Dims shape = input.shape();
  shape[input.rank() - 1] = call.integer(3);
  Tensor out = Tensor::empty(packed.device(), shape, checked_float(input.dtype()));
  if (offsets) {
    require(offsets->shape() == Dims{packed.size(0)}, "there is not an offset for each expert");
    experts.multiply_groups(out, input, integers_in(*offsets));
    return out;
  }
  std::vector<int64_t> numbers =
      chosen ? integers_in(*chosen) : std::vector<int64_t>(packed.size(0));
  if (!chosen) std::iota(numbers.begin(), numbers.end(), 0);
  require(std::ssize(numbers) == input.size(0), "there is not an expert for each of the batch");
  if (out.numel() > 0) experts.multiply_batch(out, input, std::move(numbers));
  return out;
}

// Several layers that read one input, with their results side by side, or one gating the other.
Result fused_quantized_linear(const Call& call) {
  const Tensor& input = call.tensor(0);
  const auto& matrices = call.get<std::vector<Tensor>>(1);
  const Dims &formats = call.get<Dims>(2), &widths = call.get<Dims>(3);
  const auto* biases = call.get_if<std::vector<Tensor>>(4);
  require(input.rank() > 0, "a matmul of 0-d tensors");
  require(!widths.empty() && std::ssize(matrices) == widths.size() &&
              formats.size() == widths.size() && (!biases || biases->size() == matrices.size()),
          "the matrices, formats, widths and biases differ in number");
  checked_float(input.dtype());
  QuantizedLayer layers[kMaxRank];
  int64_t total = 0;
  for (int i = 0; i < widths.size(); total += widths[i++]) {
    const Tensor* bias = biases ? &(*biases)[i] : nullptr;
    require_same_dtype({&input, bias});
    require(!bias || bias->shape() == Dims{widths[i]}, "the bias is not a matching vector");
    layers[i] = {checked_matrix(matrices[i], formats[i], widths[i], input.size(-1)), bias,
                 widths[i]};
  }
  const bool gated = call.flag(7);
  require(!gated || (widths.size() == 2 && widths[0] == widths[1] && !call.has(5)),
          "a gate needs two layers of one width, and no residual");
  return linear_with(
      call, gated ? widths[0] : total, input.size(-1), {call, -1, -1, 5, 6}, -1,
      [&](const Tensor& out, const Tensor& a, const Epilogue& epilogue) {
        launch(FusedQuantizedMatmulTask{out, a, std::span(layers, widths.size()), epilogue.residual,
                                        epilogue.activation, gated});
      });
}

}  // namespace

OpList quantized_ops() {
  // clang-format off
  return {
    {"quantize_rows", kAnyDType, "weight: tensor, format: int, importance: tensor|none = None, order: tensor|none = None, feedback: tensor|none = None", quantize_rows},
    {"dequantize_rows", kAnyDType, "packed: tensor, format: int, rows: int, cols: int, dtype: dtype", dequantize_rows},
    {"quantized_embedding", kAnyDType, "input: tensor, packed: tensor, format: int, rows: int, cols: int, dtype: dtype", quantized_embedding},
    {"quantized_linear", kAnyDType, "input: tensor, packed: tensor, format: int, rows: int, bias: tensor|none = None, cols: int|none = None, dtype: dtype|none = None", quantized_linear},
    {"quantized_linear_backward", kAnyDType, "grad: tensor, packed: tensor, format: int, cols: int", quantized_linear_backward},
    {"quantized_experts", kAnyDType, "input: tensor, packed: tensor, format: int, rows: int, offs: tensor|none, chosen: tensor|none", quantized_experts},
    {"fused_quantized_linear", kAnyDType, "input: tensor, packed: tensors, formats: ints, rows: ints, biases: tensors|none = None, residual: tensor|none = None, activation: str|none = None, gated: bool = False", fused_quantized_linear},
  };
  // clang-format on
}

}  // namespace rt::ops
