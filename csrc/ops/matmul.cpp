#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

// For the steps of a matmul that are not a MatmulTask, which does its own rounding.
Tensor at_matmul_precision(const Tensor& tensor) {
  if (!is_float(tensor.dtype()) || !tensor.device().kernels().multiplies_in_half()) return tensor;
  return as_dtype(as_dtype(tensor, DType::Float16), tensor.dtype());
}

// torch.matmul, plus a bias along the last dimension.
Tensor multiply(const Tensor& left, const Tensor& right, const Tensor* bias, DType dtype) {
  require_same_dtype({&left, &right, bias});
  require(left.rank() > 0 && right.rank() > 0, "a matmul of 0-d tensors");
  Tensor a = left.rank() == 1 ? left.unsqueeze(0) : left;
  const Tensor b = right.rank() == 1 ? right.unsqueeze(1) : right;
  const int64_t rows = a.size(-2), depth = a.size(-1), cols = b.size(-1);
  require(depth == b.size(-2), "the shapes cannot be multiplied");

  Dims shape = broadcast_shapes(a.shape().slice(0, a.rank() - 2), b.shape().slice(0, b.rank() - 2));
  Dims matrices = shape;
  if (left.rank() > 1) shape.push_back(rows);
  if (right.rank() > 1) shape.push_back(cols);
  Tensor out = Tensor::empty(a.device(), shape, dtype);
  if (depth == 0) {
    launch(CopyTask{out, bias ? Operand(*bias) : 0.0});
    return out;
  }
  if (b.rank() == 2 && a.rank() > 2) {
    // One tall matmul reads the weights once, which is worth a copy of the input.
    a = reshape(a, {a.numel() / depth, depth});
    matrices = {};
  }
  matrices.push_back(a.size(-2));
  matrices.push_back(cols);
  launch(MatmulTask{out.view(matrices), a, b, bias});
  return out;
}

// torch resizes the output of a vector times a matrix on the way, which resets its strides.
void check_vector_output(const Call& call) {
  require_supported(call.tensor(0).rank() > 1 || !call.destination.defined() ||
                        call.destination.strides() == contiguous_strides(call.destination.shape()),
                    "the output is not contiguous");
}

Result matmul(const Call& call) {
  check_vector_output(call);
  return multiply(call.tensor(0), call.tensor(1), nullptr, call.tensor(0).dtype());
}

// The forms with fixed ranks, which do not broadcast.
void check_ranks(const Tensor& a, const Tensor& b, int left_rank, int right_rank) {
  require(
      a.rank() == left_rank && b.rank() == right_rank && (left_rank < 3 || a.size(0) == b.size(0)),
      "the shapes cannot be multiplied");
}

template <int LeftRank, int RightRank>
Result fixed_matmul(const Call& call) {
  check_ranks(call.tensor(0), call.tensor(1), LeftRank, RightRank);
  return matmul(call);
}

Result linear(const Call& call) {
  const Tensor &input = call.tensor(0), &weight = call.tensor(1);
  const Tensor* bias = call.get_if<Tensor>(2);
  if (weight.rank() == 1 && !bias) return matmul(call);
  require_supported(weight.rank() == 2 && (!bias || bias->shape() == Dims{weight.size(0)}),
                    "the weight is not a matrix, or the bias not a matching vector");
  check_vector_output(call);
  return multiply(input, weight.transpose(0, 1), bias, input.dtype());
}

// torch asks this of a grouped matmul's operands, and pads its result to match.
bool has_aligned_lines(const Tensor& matrix) {
  const auto is_along = [&](int dim, int other) {
    return matrix.stride(dim) == 1 && matrix.stride(other) >= matrix.size(dim) &&
           matrix.stride(other) * size_of(matrix.dtype()) % 16 == 0;
  };
  return is_along(-1, -2) || is_along(-2, -1);
}

// A mixture of experts: the rows up to each offset are multiplied by the next of the matrices.
Result grouped_matmul(const Call& call) {
  const Tensor &rows = call.tensor(0), &matrices = call.tensor(1), &offsets = call.tensor(2);
  require_same_dtype({&rows, &matrices});
  require_supported(is_float(rows.dtype()) && rows.dtype() != DType::Float64 &&
                        offsets.dtype() == DType::Int32 &&
                        call.get_or(4, rows.dtype()) == rows.dtype(),
                    "no kernel for this dtype");
  require_supported(rows.rank() == 2 && matrices.rank() == 3 && rows.size(1) == matrices.size(1) &&
                        offsets.shape() == Dims{matrices.size(0)} && matrices.numel() > 0,
                    "the operands are not rows, matrices and an offset for each");
  const Tensor out = Tensor::empty(rows.device(), {rows.size(0), matrices.size(2)}, rows.dtype());
  require(has_aligned_lines(rows) && has_aligned_lines(matrices) && has_aligned_lines(out),
          "a stride is not a multiple of 16 bytes");
  int64_t first = 0, group = 0;
  for (int64_t end : integers_in(offsets)) {
    require(first <= end && end <= rows.size(0), "the offsets do not divide the rows");
    launch(MatmulTask{out.narrow(0, first, end - first), rows.narrow(0, first, end - first),
                      matrices.select(0, group++), nullptr});
    first = end;
  }
  launch(CopyTask{out.narrow(0, first, rows.size(0) - first), 0.0});
  return out;
}

// beta * input + alpha * a * b, for a call that ends in `beta` and `alpha`.
Tensor blend(const Call& call, Tensor out, const Tensor& a, Operand b) {
  const double beta = call.real(3), alpha = call.real(4);
  require_same_dtype({&call.tensor(0), &call.tensor(1), &call.tensor(2)});
  require_supported(alpha != 0 && call.get<Scalar>(3).dtype() != DType::Bool &&
                        call.get<Scalar>(4).dtype() != DType::Bool,
                    "alpha is zero, or a factor is bool");
  const Tensor input = at_matmul_precision(call.tensor(0)).expand(out.shape());
  if (beta == 1) {
    apply_into(out, ElementwiseOp::addcmul, {input, a, b, alpha});
  } else {
    // With a beta of zero, NaN in the input must not come through.
    apply_into(out, ElementwiseOp::blend, {beta == 0 ? 0.0 : Operand(input), beta, a, b, alpha});
  }
  return at_matmul_precision(out);
}

Tensor add_matmul(const Call& call, const Tensor& a, const Tensor& b) {
  const Tensor& input = call.tensor(0);
  if (call.real(3) == 1 && call.real(4) == 1 && b.rank() > 1 && input.shape() == Dims{b.size(-1)}) {
    return multiply(a, b, &input, a.dtype());
  }
  const Tensor wide = multiply(a, b, nullptr, widened(a.dtype()));
  return blend(call, is_half(a.dtype()) ? Tensor::empty(a.device(), wide.shape(), a.dtype()) : wide,
               wide, 1.0);
}

template <int LeftRank, int RightRank>
Result add_fixed_matmul(const Call& call) {
  check_ranks(call.tensor(1), call.tensor(2), LeftRank, RightRank);
  return add_matmul(call, call.tensor(1), call.tensor(2));
}

// A sum of matmuls is one matmul with the depths laid end to end.
Result addbmm(const Call& call) {
  const Tensor &a = call.tensor(1), &b = call.tensor(2);
  check_ranks(a, b, 3, 3);
  require(a.size(2) == b.size(1), "the shapes cannot be multiplied");
  const int64_t depth = a.size(0) * a.size(2);
  return add_matmul(call, reshape(a.transpose(0, 1), {a.size(1), depth}),
                    reshape(b, {depth, b.size(2)}));
}

Result outer(const Call& call) {
  check_ranks(call.tensor(0), call.tensor(1), 1, 1);
  const Tensor column = at_matmul_precision(call.tensor(0)).unsqueeze(1);
  return at_matmul_precision(
      apply(ElementwiseOp::mul, {column, at_matmul_precision(call.tensor(1))}));
}

Result addr(const Call& call) {
  check_ranks(call.tensor(1), call.tensor(2), 1, 1);
  const Dims shape{call.tensor(1).size(0), call.tensor(2).size(0)};
  const Tensor column = at_matmul_precision(call.tensor(1)).unsqueeze(1);
  const Tensor input = call.tensor(0).expand(shape);
  const Operand layouts[] = {input, column, call.tensor(2)};
  const Dims strides = elementwise_strides(shape, layouts);
  return blend(call, Tensor::empty(input.device(), shape, strides, input.dtype()), column,
               at_matmul_precision(call.tensor(2)));
}

}  // namespace

OpList matmul_ops() {
  // clang-format off
  return {
    {"linear", kFloats, "input: tensor, weight: tensor, bias: tensor|none = None", linear},
    {"matmul", kFloats, "input: tensor, other: tensor", matmul},
    {"mm", kFloats, "input: tensor, mat2: tensor", fixed_matmul<2, 2>},
    {"bmm", kFloats, "input: tensor, mat2: tensor", fixed_matmul<3, 3>},
    {"grouped_mm", kNumbers, "input: tensor, mat2: tensor, offs: tensor, bias: none = None, out_dtype: dtype|none = None", grouped_matmul},
    {"mv", kFloats, "input: tensor, vec: tensor", fixed_matmul<2, 1>},
    {"dot", kFloats, "input: tensor, tensor: tensor", fixed_matmul<1, 1>},
    {"outer", kNumbers, "input: tensor, vec2: tensor", outer},
    {"addmm", kFloats, "input: tensor, mat1: tensor, mat2: tensor, *, beta: number = 1, alpha: number = 1", add_fixed_matmul<2, 2>},
    {"addmv", kFloats, "input: tensor, mat: tensor, vec: tensor, *, beta: number = 1, alpha: number = 1", add_fixed_matmul<2, 1>},
    {"baddbmm", kFloats, "input: tensor, batch1: tensor, batch2: tensor, *, beta: number = 1, alpha: number = 1", add_fixed_matmul<3, 3>},
    {"addbmm", kFloats, "input: tensor, batch1: tensor, batch2: tensor, *, beta: number = 1, alpha: number = 1", addbmm},
    {"addr", kFloats, "input: tensor, vec1: tensor, vec2: tensor, *, beta: number = 1, alpha: number = 1", addr},
  };
  // clang-format on
}

}  // namespace rt::ops
