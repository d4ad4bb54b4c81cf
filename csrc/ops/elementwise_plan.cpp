#include "ops/elementwise_plan.h"

#include "ops/numbers.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

// Arithmetic on bools is logic.
void launch_on_bools(ElementwiseOp op, const Tensor& out, std::span<const Operand> inputs) {
  using enum ElementwiseOp;
  const bool is_or = op == maximum || (op == add && inputs[2].number.as<double>() == 1 &&
                                       !is_float(inputs[2].number.dtype()));
  require_supported(is_or || op == mul || op == minimum || op == sign, "no kernel for bool");
  const Operand pair[] = {inputs[0], inputs[op == sign ? 0 : 1]};
  launch(ElementwiseTask{is_or ? bitwise_or : bitwise_and, DType::Bool, out, pair});
}

}  // namespace

ElementwisePlan::ElementwisePlan(ElementwiseOp op, std::span<const Operand> inputs, int promoted,
                                 DType default_float)
    : common(common_dtype(inputs.first(promoted), default_float)),
      op_(op),
      count_(inputs.size()),
      promoted_(promoted) {
  if (rule_of(op) == DTypeRule::Math && !is_float(common)) common = default_float;
  std::ranges::copy(inputs, inputs_);
  for (const Operand& input : inputs) {
    if (!input.tensor) continue;
    if (shape_ != input.tensor->shape()) shape_ = broadcast_shapes(shape_, input.tensor->shape());
    device_ = &input.tensor->device();
  }
  require_supported(device_, "no operand is a tensor");
}

DType ElementwisePlan::result_dtype() const {
  return rule_of(op_) == DTypeRule::Comparison ? DType::Bool : common;
}

Dims ElementwisePlan::result_strides() const {
  if (layout == Layout::Contiguous) return contiguous_strides(shape_);
  if (layout == Layout::EmptyLike) return strides_like(*inputs_[0].tensor);
  const int voters = layout == Layout::ByFirstInput ? 1 : promoted_;
  // On the CPU torch first copies an input of another dtype, and a copy is neither expanded nor
  // gapped.
  const auto is_copied = [&](const Operand& input) {
    return input.tensor && input.tensor->dtype() != common && !input.tensor->is_dense() &&
           counterpart_of(*device_) == Counterpart::Cpu;
  };
  if (std::none_of(inputs_ + conditions, inputs_ + voters, is_copied)) {
    return elementwise_strides(shape_, std::span(inputs_, voters));
  }
  Tensor copies[std::extent_v<decltype(inputs_)>];
  std::vector<Operand> operands(inputs_, inputs_ + voters);
  for (int i = conditions; i < voters; ++i) {
    if (!is_copied(inputs_[i])) continue;
    const Tensor& input = *inputs_[i].tensor;
    copies[i] = Tensor::borrow(*device_, nullptr, input.shape(), strides_like(input), common);
    operands[i] = copies[i];
  }
  return elementwise_strides(shape_, operands);
}

Tensor ElementwisePlan::run() {
  Tensor out = Tensor::empty(*device_, shape_, result_strides(), result_dtype());
  launch_into(out);
  return out;
}

Tensor ElementwisePlan::output(const Call& call) const {
  const Tensor& out = call.destination;
  if (!out.defined()) return Tensor::empty(*device_, shape_, result_strides(), result_dtype());
  require_supported(out.shape() == shape_, "the output has another shape than the result");
  require_supported(
      call.in_place ? can_store(result_dtype(), out.dtype()) : result_dtype() == out.dtype(),
      "the output has another dtype than the result");
  return out;
}

Tensor ElementwisePlan::run(const Call& call) {
  Tensor out = output(call);
  launch_into(out);
  return out;
}

Tensor ElementwisePlan::fill(const Call& call, Scalar value) {
  Tensor out = output(call);
  launch(CopyTask{out, value});
  return out;
}

void ElementwisePlan::launch_into(const Tensor& out) {
  const DTypeRule rule = rule_of(op_);
  if (common == DType::Bool && (op_ == ElementwiseOp::eq || op_ == ElementwiseOp::ne)) {
    apply_into(out, ElementwiseOp::bitwise_xor, {inputs_[0], inputs_[1]});
    if (op_ == ElementwiseOp::eq) apply_into(out, ElementwiseOp::bitwise_not, {out});
    return;
  }
  const bool only_compares = rule == DTypeRule::Comparison || op_ == ElementwiseOp::where;
  const DType compute = common == DType::Bool && only_compares ? DType::Int32 : widened(common);
  if (compute == DType::Bool && rule == DTypeRule::Arithmetic) {
    return launch_on_bools(op_, out, std::span(inputs_, count_));
  }
  if (!computes_in(rule, compute)) unsupported("no kernel for ", name_of(common));

  // torch rounds operands to a half result's dtype first, but for some numbers.
  const Counterpart counterpart = counterpart_of(*device_);
  ElementwiseOp launched = op_;
  std::vector<Tensor> rounded;
  for (int i = conditions; i < count_; ++i) {
    Operand& input = inputs_[i];
    // On a GPU, a tensor of one element is a tensor like any other.
    const bool is_number =
        !input.tensor || (counterpart == Counterpart::Cpu && input.tensor->numel() == 1);
    const bool rounds =
        is_half(common) && i < promoted_ && !(is_number && keeps_precision(counterpart, op_, i));
    if (!input.tensor) {
      require_supported(
          fits(input.number, rounds ? common : compute) && can_store(input.number.dtype(), compute),
          "a number does not fit the dtype");
      if (i >= promoted_) continue;
      const StepWithNumber step = step_with_number(counterpart, op_, i, input.number, common);
      input.number = step.number;
      launched = step.op;
    } else if (rounds && input.tensor->dtype() != common && input.tensor->dtype() != DType::Bool) {
      rounded.reserve(count_);
      input.tensor = &rounded.emplace_back(as_dtype(*input.tensor, common));
    }
  }
  launch(ElementwiseTask{launched, compute, out, std::span(inputs_, count_)});
}

Tensor apply(const Call& call, ElementwiseOp op, std::initializer_list<Operand> inputs) {
  return ElementwisePlan(op, inputs, inputs.size(), call.default_float).run(call);
}

}  // namespace rt::ops
