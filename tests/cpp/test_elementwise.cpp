#include "tensors.h"

namespace rt::testing {
namespace {

using namespace std;  // The references read as formulas.

constexpr ElementwiseOp kAllOps[] = {
#define ROW(name, functor, rule, signature) ElementwiseOp::name,
    RT_ELEMENTWISE_TABLE(ROW)
#undef ROW
};
constexpr const char* kNames[] = {
#define ROW(name, functor, rule, signature) #name,
    RT_ELEMENTWISE_TABLE(ROW)
#undef ROW
};

using Arguments = std::array<double, 5>;

struct Reference {
  int arity;
  double value;
};

double logistic(double x) { return 1 / (1 + exp(-x)); }

// The compiler reports an operation that is missing here.
Reference reference(ElementwiseOp op, DType compute, const Arguments& arguments) {
  const auto [a, b, c, d, e] = arguments;
  const int64_t i = a, j = b;
  const bool integral = !is_float(compute);
  using Op = ElementwiseOp;
  switch (op) {
    case Op::add: return {3, a + c * b};
    case Op::sub: return {3, a - c * b};
    case Op::mul: return {2, a * b};
    case Op::neg: return {1, -a};
    case Op::abs: return {1, fabs(a)};
    case Op::sign: return {1, double((a > 0) - (a < 0))};
    case Op::square: return {1, a * a};
    case Op::maximum:
    case Op::clamp_min: return {2, fmax(a, b)};
    case Op::minimum:
    case Op::clamp_max: return {2, fmin(a, b)};
    case Op::clamp: return {3, fmin(fmax(a, b), c)};
    case Op::relu: return {1, fmax(a, 0)};
    case Op::relu6: return {1, clamp(a, 0.0, 6.0)};
    case Op::ceil: return {1, ceil(a)};
    case Op::floor: return {1, floor(a)};
    case Op::round: return {1, nearbyint(a)};
    case Op::trunc: return {1, trunc(a)};
    case Op::div_trunc: return {2, trunc(a / b)};
    case Op::div_floor: return {2, floor(a / b)};
    case Op::fmod: return {2, fmod(a, b)};
    case Op::remainder: return {2, a - b * floor(a / b)};
    case Op::pow: return {2, integral && b < 0 && fabs(a) != 1 ? 0 : pow(a, b)};
    case Op::cube: return {1, a * a * a};
    case Op::where: return {3, a != 0 ? b : c};
    case Op::div: return {2, a / b};
    case Op::reciprocal: return {1, 1 / a};
    case Op::atan2: return {2, atan2(a, b)};
    case Op::exp: return {1, exp(a)};
    case Op::expm1: return {1, expm1(a)};
    case Op::log: return {1, log(a)};
    case Op::log1p: return {1, log1p(a)};
    case Op::sqrt: return {1, sqrt(a)};
    case Op::rsqrt: return {1, 1 / sqrt(a)};
    case Op::erf: return {1, erf(a)};
    case Op::lgamma: return {1, lgamma(a)};
    case Op::sin: return {1, sin(a)};
    case Op::cos: return {1, cos(a)};
    case Op::tan: return {1, tan(a)};
    case Op::asin: return {1, asin(a)};
    case Op::acos: return {1, acos(a)};
    case Op::atan: return {1, atan(a)};
    case Op::sinh: return {1, sinh(a)};
    case Op::cosh: return {1, cosh(a)};
    case Op::tanh: return {1, tanh(a)};
    case Op::asinh: return {1, asinh(a)};
    case Op::acosh: return {1, acosh(a)};
    case Op::atanh: return {1, atanh(a)};
    case Op::sigmoid: return {1, logistic(a)};
    case Op::frac: return {1, a - trunc(a)};
    case Op::lerp: return {3, a + c * (b - a)};
    case Op::addcmul: return {4, a + d * b * c};
    case Op::addcdiv: return {4, a + d * b / c};
    case Op::leaky_relu: return {2, a > 0 ? a : a * b};
    case Op::elu: return {2, a > 0 ? a : b * expm1(a)};
    case Op::gelu: return {1, a * erfc(-a / sqrt(2)) / 2};
    case Op::gelu_tanh: return {1, a * (1 + tanh(sqrt(M_2_PI) * (a + 0.044715 * a * a * a))) / 2};
    case Op::silu: return {1, a * logistic(a)};
    case Op::mish: return {1, a * tanh(log1p(exp(a)))};
    case Op::hardsigmoid: return {1, clamp(a / 6 + 0.5, 0.0, 1.0)};
    case Op::hardswish: return {1, a * clamp(a / 6 + 0.5, 0.0, 1.0)};
    case Op::softplus: return {3, a * b > c ? a : log1p(exp(a * b)) / b};
    case Op::blend: return {5, b * a + e * c * d};
    case Op::scale_shift: return {3, a * b + c};
    case Op::norm_scale: return {3, a / sqrt(b + c)};
    case Op::eq: return {2, double(a == b)};
    case Op::ne: return {2, double(a != b)};
    case Op::lt: return {2, double(a < b)};
    case Op::le: return {2, double(a <= b)};
    case Op::gt: return {2, double(a > b)};
    case Op::ge: return {2, double(a >= b)};
    case Op::isclose: return {5, double(a == b || c <= d)};
    case Op::bitwise_and: return {2, double(i & j)};
    case Op::bitwise_or: return {2, double(i | j)};
    case Op::bitwise_xor: return {2, double(i ^ j)};
    case Op::bitwise_not: return {1, double(compute == Bool ? !i : ~i)};
    case Op::bitwise_left_shift: return {2, j < 0 ? 0 : ldexp(a, j)};
    case Op::bitwise_right_shift: return {2, floor(ldexp(a, j < 0 ? -63 : -j))};
  }
  throw Failure{message(kNames[int(op)], " has no reference")};
}

void check_elementwise(ElementwiseOp op, DType compute, const Tensor& out,
                       const std::vector<Operand>& inputs) {
  std::string description = message(kNames[int(op)], " in ", name_of(compute), " of ");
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
    const double value = reference(op, compute, arguments).value;
    expected.add(value, fabs(value) + fabs(arguments[0]));
  }
  expect_output(description, ElementwiseTask{op, compute, out, inputs}, expected);
}

// Multiples of 1/16 give ties, poles and arguments outside a function's domain.
HeapTensor operand(const Dims& shape, DType dtype, Layout layout = Contiguous) {
  return random_tensor(shape, dtype, layout, 7, 1.0 / 16);
}

TEST(elementwise_operations_match_their_formulas_in_every_dtype) {
  const Dims shape{3, 131};
  for (ElementwiseOp op : kAllOps) {
    for (DType dtype : {Float32, Float64, DType::BFloat16, DType::Float16, Int32, Int64, Bool}) {
      if (!computes_in(rule_of(op), widened(dtype))) continue;
      std::vector<HeapTensor> tensors;
      while (std::ssize(tensors) < reference(op, dtype, {}).arity) {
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
