// The rows of common/elementwise_table.h, and the operations that choose among them.
#include <cmath>

#include "common/elementwise_rows.h"
#include "ops/dropout.h"
#include "ops/elementwise_plan.h"
#include "ops/numbers.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

using E = ElementwiseOp;
using Layout = ElementwisePlan::Layout;

DType dtype_of(const Operand& operand) {
  return operand.tensor ? operand.tensor->dtype() : operand.number.dtype();
}

bool follows_gpu(const Tensor& tensor) {
  return counterpart_of(tensor.device()) == Counterpart::Gpu;
}

Tensor run_row(const Call& call, E op, std::span<const Operand> inputs, int promoted) {
  for (int i = 0; i < std::ssize(inputs); ++i) {
    require_supported(dtype_of(inputs[i]) != DType::Bool || (i < promoted && op != E::sub),
                      "a bool is not allowed here");
  }
  return ElementwisePlan(op, inputs, promoted, call.default_float).run(call);
}

Op table_row(const ElementwiseRow& row) {
  const DTypeRule rule = rule_of(row.op);
  const bool integers_only = rule == DTypeRule::Bitwise || rule == DTypeRule::Integer;
  Op op(row.name,
        integers_only                 ? kIntegers
        : rule == DTypeRule::Floating ? kFloats
                                      : kNumbers,
        row.signature, {});
  if (std::ssize(op.signature.parameters) != row.arity) {
    fail("the signature of ", row.name, " does not have its functor's ", row.arity, " parameters");
  }
  const int promoted =
      std::ranges::count_if(op.signature.parameters,
                            [](const Parameter& parameter) { return parameter.kinds & kTensor; });
  op.body = [id = row.op, promoted](const Call& call) {
    Operand inputs[kMaxParameters];
    for (int i = 0; i < call.count; ++i) inputs[i] = call.operand(i);
    return run_row(call, id, std::span(inputs, call.count), promoted);
  };
  return op;
}

Result reverse_sub(const Call& call) {
  const Operand inputs[] = {call.operand(1), call.operand(0), call.operand(2)};
  return run_row(call, E::sub, inputs, 2);
}

// torch computes `number / tensor` as a reciprocal and a product.
Result reverse_div(const Call& call) {
  return apply(E::mul, {apply(call, E::reciprocal, {call.tensor(0)}), call.operand(1)});
}

// The operations for which an integer divisor of zero is an error.
template <E Op>
Result divide(const Call& call) {
  const Operand inputs[] = {call.operand(0), call.operand(1)};
  ElementwisePlan plan(Op, inputs, 2, call.default_float);
  if (!is_float(plan.common)) {
    const Tensor* divisor = inputs[1].tensor;
    require(divisor ? all_true(as_dtype(as_dtype(*divisor, plan.common), DType::Bool))
                    : inputs[1].number.as<bool>(),
            "integer division by zero");
  } else if ((Op == E::div_trunc || Op == E::div_floor) && !inputs[1].tensor) {
    require_supported(!follows_gpu(*inputs[0].tensor),
                      "on a GPU, torch rounds the product with the number's reciprocal");
  }
  return plan.run(call);
}

Result divide_with_mode(const Call& call) {
  if (!call.has(2)) return apply(call, E::div, {call.operand(0), call.operand(1)});
  const std::string_view mode = call.get<std::string_view>(2);
  require(mode == "trunc" || mode == "floor", "unknown rounding mode");
  return mode == "trunc" ? divide<E::div_trunc>(call) : divide<E::div_floor>(call);
}

// The inputs after the first are numbers, which take part in promotion but not in the layout.
Tensor with_numbers(const Call& call, E op, std::initializer_list<Operand> inputs,
                    Layout layout = Layout::ByFirstInput) {
  ElementwisePlan plan(op, inputs, inputs.size(), call.default_float);
  plan.layout = layout;
  return plan.run(call);
}

Result power(const Call& call) {
  const Operand inputs[] = {call.operand(0), call.operand(1)};
  ElementwisePlan plan(E::pow, inputs, 2, call.default_float);
  if (!inputs[0].tensor) plan.layout = Layout::Contiguous;
  if (inputs[1].tensor) return plan.run(call);

  plan.layout = Layout::ByFirstInput;
  const double exponent = inputs[1].number.as<double>();
  require(is_float(plan.common) || exponent >= 0, "an integer to a negative power");
  const auto as = [&](E op, Operand base) {
    ElementwisePlan shortcut(op, std::span(&base, 1), 1, call.default_float);
    shortcut.common = plan.common;
    return shortcut.run(call);
  };
  // Besides being faster, these differ from pow at -0 and -infinity, and so do torch's.
  const bool has_shortcuts = plan.common != DType::Float16 || follows_gpu(*inputs[0].tensor);
  if (exponent == 2) return as(E::square, inputs[0]);
  if (exponent == 3) return as(E::cube, inputs[0]);
  if (exponent == -1) return as(E::reciprocal, inputs[0]);
  if (exponent == 0.5 && has_shortcuts) return as(E::sqrt, inputs[0]);
  if (exponent == -0.5 && has_shortcuts) return as(E::rsqrt, inputs[0]);
  // The CPU's kernel takes this shortcut itself, in one pass, unless the square must be rounded.
  const bool is_one_pass =
      inputs[0].tensor->device().memory() == MemoryKind::Host && !is_half(plan.common);
  if (exponent == -2 && has_shortcuts && !is_one_pass) {
    const Tensor squares = as(E::square, inputs[0]);
    apply_into(squares, E::reciprocal, {squares});
    return squares;
  }
  if (exponent == 0 && is_float(plan.common)) return plan.fill(call, 1.0);
  if (exponent == 1) return with_numbers(call, E::mul, {inputs[0], inputs[1]});
  return plan.run(call);
}

template <E Op, int Bound = 1>
Result clamp_one_side(const Call& call) {
  const Operand input = call.operand(0), bound = call.operand(Bound);
  return bound.tensor ? apply(call, Op, {input, bound}) : with_numbers(call, Op, {input, bound});
}

Result clamp(const Call& call) {
  require(call.has(1) || call.has(2), "clamp needs a bound");
  if (call.has(1) != call.has(2)) {
    const Operand bound = call.operand(call.has(1) ? 1 : 2);
    require_supported(bound.tensor || !std::isnan(bound.number.as<double>()),
                      "versions of torch disagree on a lone bound of NaN");
  }
  if (!call.has(2)) return clamp_one_side<E::clamp_min>(call);
  if (!call.has(1)) return clamp_one_side<E::clamp_max, 2>(call);
  const Operand input = call.operand(0), low = call.operand(1), high = call.operand(2);
  if (low.tensor && high.tensor) return apply(call, E::clamp, {input, low, high});
  // Beside a number, torch reads the other bound as a number too.
  const auto number = [](const Operand& bound) {
    return bound.tensor ? item(*bound.tensor) : bound.number;
  };
  return with_numbers(call, E::clamp, {input, number(low), number(high)});
}

Result relu6(const Call& call) {
  return with_numbers(call, E::relu6, {call.operand(0)}, Layout::EmptyLike);
}

Result hardtanh(const Call& call) {
  require(call.real(1) <= call.real(2), "the bounds are in the wrong order");
  return with_numbers(call, E::clamp, {call.operand(0), call.operand(1), call.operand(2)},
                      Layout::EmptyLike);
}

Result round_to_decimals(const Call& call) {
  const Tensor& input = call.tensor(0);
  // On a GPU, torch rounds the scale and each step to a half type.
  const DType dtype = follows_gpu(input) ? input.dtype() : widened(input.dtype());
  const double decimals = call.real(1);
  const double scale = with_type(
      dtype, [&]<class T> { return cast<double>(cast<T>(std::pow(10, std::abs(decimals)))); });
  const bool finer = decimals >= 0;
  require_supported(input.numel() > 0, "the input is empty");
  const Operand operands[] = {input};
  const Dims strides = elementwise_strides(input.shape(), operands);
  const Tensor wide = copy_of(input, strides, dtype);
  apply_into(wide, finer ? E::mul : E::div, {wide, scale});
  apply_into(wide, E::round, {wide});
  apply_into(wide, finer ? E::div : E::mul, {wide, scale});
  return wide.dtype() == input.dtype() ? wide : copy_of(wide, strides, input.dtype());
}

Result gelu(const Call& call) {
  const std::string_view form = call.get<std::string_view>(1);
  require(form == "none" || form == "tanh", "unknown approximation");
  return apply(call, form == "none" ? E::gelu : E::gelu_tanh, {call.operand(0)});
}

Result lerp(const Call& call) {
  const Operand inputs[] = {call.operand(0), call.operand(1), call.operand(2)};
  for (const Operand& input : inputs) {  // Torch promotes a 0-d tensor.
    require_supported(!input.tensor || input.tensor->dtype() == call.tensor(0).dtype(),
                      "the dtypes differ");
  }
  return run_row(call, E::lerp, inputs, inputs[2].tensor ? 3 : 2);
}

Result choose(const Call& call, const std::array<Operand, 3>& inputs, DType dtype, Layout layout) {
  require(inputs[0].tensor->dtype() == DType::Bool, "the condition is not bool");
  ElementwisePlan plan(E::where, inputs, 3, call.default_float);
  plan.common = dtype;
  plan.conditions = 1;
  plan.layout = layout;
  return plan.run(call);
}

Result where(const Call& call) {
  const Operand choices[] = {call.operand(1), call.operand(2)};
  return choose(call, {call.operand(0), choices[0], choices[1]},
                common_dtype(choices, call.default_float), Layout::ByAllInputs);
}

Result masked_fill(const Call& call) {
  const Tensor& input = call.tensor(0);
  Operand value = call.operand(2);
  if (value.tensor && value.tensor->dtype() != input.dtype()) value = item(*value.tensor);
  if (value.tensor) {
    require(value.tensor->rank() == 0, "the value has dimensions");
  } else if (!is_float(input.dtype())) {
    require_supported(fits(value.number, input.dtype()), "a number does not fit the dtype");
    value.number =
        input.dtype() == DType::Bool ? value.number.as<bool>() : value.number.as<int64_t>();
  }
  return choose(call, {call.operand(1), value, input}, input.dtype(), Layout::Contiguous);
}

template <E Op>
Result binary(const Call& call) {
  return apply(call, Op, {call.operand(0), call.operand(1)});
}

Result logical_not(const Call& call) { return apply(call, E::bitwise_not, {call.operand(0)}); }

// Outside training it gives its input back.
Result dropout(const Call& call) {
  const double rate = call.real(1);
  require_supported(rate >= 0 && rate <= 1 && (rate == 0 || !call.flag(2)), kDrawsRandomNumbers);
  return {};
}

}  // namespace

OpList elementwise_ops() {
  OpList ops;
  for (const ElementwiseRow& row : kElementwiseRows) {
    if (*row.signature) ops.push_back(table_row(row));
  }

  constexpr const char* kTwoOperands = "input: operand, other: operand";
  constexpr const char* kTwoTensors = "input: tensor, other: tensor";
  constexpr DTypeSet kFlags = only(DType::Bool);
  // clang-format off
  ops.insert(ops.end(), {
    {"rsub", kNumbers, "input: tensor, other: operand, *, alpha: number = 1", reverse_sub},
    {"rdiv", kNumbers, "input: tensor, other: operand", reverse_div},
    {"div", kNumbers, "input: operand, other: operand, *, rounding_mode: str|none", divide_with_mode},
    {"floor_divide", kNumbers, kTwoOperands, divide<E::div_floor>},
    {"fmod", kNumbers, kTwoOperands, divide<E::fmod>},
    {"remainder", kNumbers, kTwoOperands, divide<E::remainder>},
    {"pow", kNumbers, "input: operand, exponent: operand", power},
    {"min", kNumbers, kTwoTensors, binary<E::minimum>},
    {"max", kNumbers, kTwoTensors, binary<E::maximum>},
    {"clamp", kNumbers, "input: tensor, min: operand|none = None, max: operand|none = None", clamp},
    {"clamp_min", kNumbers, "input: tensor, min: operand", clamp_one_side<E::clamp_min>},
    {"clamp_max", kNumbers, "input: tensor, max: operand", clamp_one_side<E::clamp_max>},
    {"relu6", kNumbers, "input: tensor", relu6},
    {"hardtanh", kFloats, "input: tensor, min_val: number = -1, max_val: number = 1", hardtanh},
    {"round", kFloats, "input: tensor, *, decimals: int", round_to_decimals},
    {"gelu", kFloats, "input: tensor, *, approximate: str", gelu},
    {"lerp", kFloats, "input: tensor, end: tensor, weight: operand", lerp},
    {"where", kNumbers, "condition: tensor, input: operand, other: operand", where},
    {"masked_fill", kNumbers, "input: tensor, mask: tensor, value: operand", masked_fill},
    {"logical_and", kFlags, kTwoTensors, binary<E::bitwise_and>},
    {"logical_or", kFlags, kTwoTensors, binary<E::bitwise_or>},
    {"logical_xor", kFlags, kTwoTensors, binary<E::bitwise_xor>},
    {"logical_not", kFlags, "input: tensor", logical_not},
    {"dropout", kAnyDType, "input: tensor, p: number, training: bool", dropout},
  });
  // clang-format on
  return ops;
}

}  // namespace rt::ops
