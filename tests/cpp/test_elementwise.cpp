#include "formulas.h"
#include "tensors.h"

namespace rt::testing {
namespace {

void check_elementwise(ElementwiseOp op, DType compute, const Tensor& out,
                       const std::vector<Operand>& inputs) {
  std::string description =
      message(kElementwiseRows[int(op)].name, " in ", name_of(compute), " of ");
  std::vector<Values> columns;
  for (const Operand& input : inputs) {
    description += input.tensor ? describe(*input.tensor) : "a number; ";
    columns.push_back(input.tensor ? values_of(input.tensor->expand(out.shape()))
                                   : Values(out.numel(), input.number.as<double>()));
  }
  Expected expected;
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    Arguments arguments{};
    for (size_t k = 0; k < columns.size(); ++k) arguments[k] = columns[k][i];
    const double value = formula(op, compute, arguments);
    expected.add(value, std::fabs(value) + std::fabs(arguments[0]));
  }
  expect_output(description, ElementwiseTask{op, compute, out, inputs}, expected);
}

// Multiples of 1/16 give ties, poles and arguments outside a function's domain.
HeapTensor operand(const Dims& shape, DType dtype, Layout layout = Contiguous) {
  return random_tensor(shape, dtype, layout, 7, 1.0 / 16);
}

TEST(elementwise_operations_match_their_formulas_in_every_dtype) {
  const Dims shape{3, 131};
  for (const ElementwiseRow& row : kElementwiseRows) {
    const ElementwiseOp op = row.op;
    for (DType dtype : {Float32, Float64, DType::BFloat16, DType::Float16, Int32, Int64, Bool}) {
      if (!computes_in(rule_of(op), widened(dtype))) continue;
      std::vector<HeapTensor> tensors;
      while (std::ssize(tensors) < row.arity) {
        tensors.push_back(operand(shape, dtype, PaddedRows));
      }
      if (tensors.size() > 1 && dtype != Bool) {  // No kernel is asked to divide an integer by 0.
        Values divisors = values_of(tensors[1]);
        std::ranges::replace(divisors, 0, 1);
        assign(tensors[1], divisors);
      }
      const HeapTensor out(shape, rule_of(op) == DTypeRule::Comparison ? Bool : dtype);
      check_elementwise(op, widened(dtype), out, {tensors.begin(), tensors.end()});
    }
  }
}

TEST(elementwise_handles_every_length_of_tail) {
  for (DType dtype : {Float32, Float64, DType::BFloat16, Bool}) {
    const ElementwiseOp op = dtype == Bool ? ElementwiseOp::bitwise_xor : ElementwiseOp::mul;
    for (int64_t length = 1; length < 140; length += length < 35 ? 1 : 13) {
      check_elementwise(op, widened(dtype), HeapTensor({length}, dtype),
                        {operand({length}, dtype), operand({length}, dtype)});
    }
  }
}

TEST(elementwise_broadcasts_converts_and_follows_any_strides) {
  for (const Dims& shape : {Dims{3, 5, 2}, Dims{2, 19, 37}}) {
    for (Layout to : {Contiguous, Transposed, Spaced}) {
      for (Layout from : {Contiguous, Reversed, PaddedRows, Spaced}) {
        for (const Dims& other : {Dims{}, Dims{shape[2]}, Dims{shape[1], 1}, shape}) {
          check_elementwise(ElementwiseOp::add, Float32, HeapTensor(shape, Float32, to),
                            {operand(shape, Float32, from), operand(other, Int16), 0.5});
        }
      }
    }
  }
}

TEST(elementwise_splits_large_tensors_into_tiles) {
  for (const Dims& shape : {Dims{1, 70'001}, Dims{263, 259}, Dims{11'003, 3}, Dims{17, 2051}}) {
    check_elementwise(ElementwiseOp::scale_shift, Float32, HeapTensor(shape, DType::Float16),
                      {operand(shape, Float32, Transposed), operand({shape[0], 1}, Float32),
                       operand({shape[1]}, DType::BFloat16)});
  }
  check_elementwise(ElementwiseOp::frac, Float64, HeapTensor({70'001}, Float64),
                    {operand({70'001}, Float64)});
}

TEST(elementwise_works_in_place) {
  for (Layout layout : {Contiguous, PaddedRows, Spaced}) {
    const HeapTensor start = operand({250, 137}, Float32), x(start.shape(), Float32, layout);
    const Operand inputs[] = {x, 3.0};
    Expected expected;
    for (double value : values_of(start)) expected.add(3 * value);
    expect_output("itself", x, expected, [&] {
      launch(CopyTask{x, start});
      launch(ElementwiseTask{ElementwiseOp::mul, Float32, x, inputs});
    });
  }
}

TEST(elementwise_divides_the_lowest_integer_by_minus_one_without_a_trap) {
  const HeapTensor lowest({33}, Int32);
  assign(lowest, Values(33, INT32_MIN));
  const Operand inputs[] = {lowest, Scalar(-1)};
  const HeapTensor out({33}, Int32);
  expect_output("the quotient", ElementwiseTask{ElementwiseOp::div_floor, Int32, out, inputs},
                {Values(33, INT32_MIN), Values(33)});
  expect_output("the rest", ElementwiseTask{ElementwiseOp::remainder, Int32, out, inputs},
                {Values(33), Values(33)});
}

}  // namespace
}  // namespace rt::testing
