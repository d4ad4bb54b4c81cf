// The comparisons that take more than one launch.
#include "ops/elementwise_plan.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace rt::ops {
namespace {

using E = ElementwiseOp;

// Rounds after the same steps as torch, which decides the borderline cases.
Result is_close(const Call& call) {
  require_same_dtype({&call.tensor(0), &call.tensor(1)});
  require(call.real(2) >= 0 && call.real(3) >= 0, "a tolerance is negative");
  if (call.real(2) == 0 && call.real(3) == 0 && !is_float(call.tensor(0).dtype())) {
    return apply(E::eq, {call.tensor(0), call.tensor(1)});
  }
  const DType dtype =
      is_float(call.tensor(0).dtype()) ? call.tensor(0).dtype() : call.default_float;
  const Tensor a = as_dtype(call.tensor(0), dtype), b = as_dtype(call.tensor(1), dtype);
  const Tensor distance = apply(E::abs, {apply(E::sub, {a, b, 1.0})});
  const Tensor allowed =
      apply(E::add, {apply(E::abs, {apply(E::mul, {b, call.real(2)})}), call.real(3), 1.0});
  const Operand inputs[] = {a, b, distance, allowed, call.real(4)};
  return ElementwisePlan(E::isclose, inputs, 2, dtype).run();
}

Result equal(const Call& call) {
  const Tensor &a = call.tensor(0), &b = call.tensor(1);
  if (a.shape() != b.shape()) return Scalar(false);
  // Tensors that differ mostly do so early: look at a corner first.
  Dims corner = a.shape();
  for (int64_t& size : corner) size = std::min<int64_t>(size, &size == &corner.back() ? 64 : 1);
  const auto same = [](const Dims& shape, const Tensor& x, const Tensor& y) {
    return all_true(
        apply(E::eq, {x.as_strided(shape, x.strides()), y.as_strided(shape, y.strides())}));
  };
  return Scalar((a.numel() <= 4096 || same(corner, a, b)) && same(a.shape(), a, b));
}

}  // namespace

OpList comparison_ops() {
  return {
      {"isclose", kNumbers,
       "input: tensor, other: tensor, rtol: number = 1e-5, atol: number = 1e-8, equal_nan: bool = "
       "False",
       is_close},
      {"equal", kNumbers, "input: tensor, other: tensor", equal},
  };
}

}  // namespace rt::ops
