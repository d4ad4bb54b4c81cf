// Operations that keep a graph away from the host, composed of the op table's.
#include "graph/overloads.h"
#include "graph/reserve.h"
#include "ops/invoke.h"
#include "ops/primitives.h"
#include "ops/strides.h"

namespace rt::graph {
namespace {

using namespace ops;
using E = ElementwiseOp;

// A row program into a new tensor, which is laid out as an elementwise result would be.
Result row_program(const Call& call) {
  static const Op& fused_rows = *std::ranges::find_if(
      op_table(), [](const Op& op) { return op.name == std::string_view("fused_rows"); });
  const auto& inputs = call.get<std::vector<Tensor>>(0);
  Dims shape;
  for (const Tensor& input : inputs) shape = broadcast_shapes(shape, input.shape());
  const std::vector<Operand> operands(inputs.begin(), inputs.end());
  Dims strides = elementwise_strides(shape, operands);
  if (call.flag(3)) {
    require(!shape.empty(), "there are no rows");
    shape.back() = 1;
    strides = contiguous_strides(shape);
  }
  Call inner;
  inner.count = 3;
  std::copy_n(call.values, 2, inner.values);
  inner.destination = Tensor::empty(inputs.front().device(), shape, strides, call.get<DType>(2));
  return fused_rows.body(inner);
}

Result laid_out(const Call& call) {
  const Tensor& input = call.tensor(0);
  Dims order = call.get<Dims>(1);
  if (input.permute(order).is_contiguous()) return {};
  std::ranges::reverse(order);
  return copy_of(input, dense_strides(input.shape(), order), input.dtype());
}

// The indexed dimensions are taken as one, and so are their indices.
Result index(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int first = wrap_dim(call.integer(1), input.rank());
  Tensor flat;
  int last = first;
  for (const Tensor& given : call.get<std::vector<Tensor>>(2)) {
    const int64_t size = input.size(last++);
    require(size > 0 && all_true(apply(E::lt, {given, Scalar(size)})) &&
                all_true(apply(E::ge, {given, Scalar(-size)})),
            "an index is out of range");
    const Tensor wrapped = apply(E::remainder, {given, Scalar(size)});
    flat = flat.defined() ? apply(E::add, {wrapped, flat, Scalar(size)}) : wrapped;
  }
  const Dims& shape = input.shape();
  const Dims merged = spliced(shape, first, last, {shape.slice(first, last).product()});
  const Tensor picked = compute(
      "index_select", {reshape(input, merged), Scalar(first), reshape(flat, {flat.numel()})});
  return picked.view(spliced(shape, first, last, flat.shape()));
}

Result repeat_interleave(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int64_t repeats = call.integer(1);
  require_supported(input.rank() > 0 && input.numel() > 0 && repeats > 0 && repeats <= INT32_MAX,
                    "the result is empty or huge");
  const int dim = wrap_dim(call.integer(2), input.rank());
  const Dims around = shape_around(input.shape(), dim);
  const Dims spread{around[0] * around[1], repeats, around[2]};
  const Tensor out = Tensor::empty(
      input.device(), spliced(input.shape(), dim, dim + 1, {around[1] * repeats}), input.dtype());
  launch(CopyTask{out.view(spread), reshape(input, {spread[0], 1, spread[2]}).expand(spread)});
  return out;
}

Result roll(const Call& call) {
  const Tensor& input = call.tensor(0);
  require_supported(input.rank() > 0 && input.numel() > 0, "it is empty, or has no dimensions");
  const int dim = wrap_dim(call.integer(2), input.rank());
  const int64_t size = input.size(dim), moved = (call.integer(1) % size + size) % size;
  const std::vector pieces{input.narrow(dim, (size - moved) % size, moved ? moved : size),
                           input.narrow(dim, 0, moved ? size - moved : 0)};
  return compute("cat", {pieces, Scalar(dim)});
}

Result append(const Call& call) {
  const Tensor &input = call.tensor(0), &rows = call.tensor(1);
  const int dim = wrap_dim(call.integer(2), input.rank());
  Dims expected = input.shape();
  expected[dim] = rows.size(dim);
  require(rows.shape() == expected, "the shapes do not match");
  require_supported(input.numel() > 0 && input.dtype() == rows.dtype(), "it is an unusual cat");
  return Reserve::append(input, rows, dim);
}

}  // namespace

OpList composite_ops() {
  // clang-format off
  return {
    {"row_program", kAnyDType, "inputs: tensors, program: str, dtype: dtype, per_row: bool", row_program},
    {"laid_out", kAnyDType, "input: tensor, order: ints", laid_out},
    {"index", kAnyDType, "input: tensor, dim: int, indices: tensors", index},
    {"repeat_interleave", kAnyDType, "input: tensor, repeats: int, dim: int", repeat_interleave},
    {"roll", kAnyDType, "input: tensor, shifts: int, dims: int", roll},
    {"append", kAnyDType, "input: tensor, rows: tensor, dim: int", append},
    attention_op("attention_over_cache", true),
  };
  // clang-format on
}

}  // namespace rt::graph
