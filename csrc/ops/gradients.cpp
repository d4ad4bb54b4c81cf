// Dropout, and the backward passes of activations, norms and softmax.
#include <map>

#include "common/gradient_tasks.h"
#include "ops/dropout.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

Tensor in_memory_order(const Tensor& dense) { return dense.as_strided({dense.numel()}, {1}); }

// The result is laid out as the product of `operands` would be.
Tensor multiply_by_slopes(Activation activation, const Tensor& grad, const Tensor& saved,
                          double parameter, std::initializer_list<Operand> operands) {
  require(grad.shape() == saved.shape() && is_float(grad.dtype()), "the gradient does not match");
  const Dims strides = elementwise_strides(grad.shape(), operands);
  const auto laid_out = [&](const Tensor& tensor) {
    const bool suits = strides_match(tensor.shape(), tensor.strides(), strides);
    return in_memory_order(suits ? tensor : copy_of(tensor, strides, tensor.dtype()));
  };
  Tensor out = Tensor::empty(grad.device(), grad.shape(), strides, grad.dtype());
  launch(ActivationBackwardTask{activation, in_memory_order(out), laid_out(grad), laid_out(saved),
                                parameter});
  return out;
}

Result activation_backward(const Call& call) {
  using enum Activation;
  static const std::map<std::string_view, Activation> kNames = {
      {"relu", Relu}, {"sigmoid", Sigmoid},    {"tanh", Tanh}, {"leaky_relu", LeakyRelu},
      {"elu", Elu},   {"gelu", Gelu},          {"silu", Silu}, {"gelu_tanh", GeluTanh},
      {"mish", Mish}, {"hardswish", HardSwish}};
  const Tensor &grad = call.tensor(0), &saved = call.tensor(1);
  const auto named = kNames.find(call.get<std::string_view>(2));
  require(named != kNames.end(), "there is no such activation");
  require_same_dtype({&grad, &saved});
  // A relu's result comes first in torch. A channels-last network relies on that after a `sum`.
  if (named->second == Relu) return multiply_by_slopes(Relu, grad, saved, 0, {saved, grad});
  return multiply_by_slopes(named->second, grad, saved, call.real(3), {grad, saved});
}

Tensor drop(const Tensor& input, const Tensor& kept, double rate) {
  require(kept.dtype() == DType::Bool, "the mask is not bool");
  return multiply_by_slopes(Activation::Dropout, input, kept, kept_scale(rate, input.dtype()),
                            {input, kept});
}

Result dropout_forward(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor kept =
      Tensor::empty(input.device(), input.shape(), strides_like(input), DType::Bool);
  draw_kept(kept, call.real(1), call.get<Generator>(2));
  return std::vector{drop(input, kept, call.real(1)), kept};
}

Result dropout_backward(const Call& call) {
  return drop(call.tensor(0), call.tensor(1), call.real(2));
}

// The input's gradient, and with `parameters` the weight's and the bias's.
Result norm_backward(const Call& call) {
  const Tensor &grad = call.tensor(0), &input = call.tensor(1);
  const Dims& trailing = call.get<Dims>(2);
  const Tensor* weight = call.get_if<Tensor>(3);
  const int leading = input.rank() - trailing.size();
  require(leading >= 0 && input.shape().slice(leading, input.rank()) == trailing &&
              grad.shape() == input.shape() && (!weight || weight->shape() == trailing),
          "the shapes do not match");
  require_same_dtype({&grad, &input});
  require_supported(input.numel() > 0, "the input is empty");
  const int64_t n = trailing.product(), rows = input.numel() / n;

  // The parts depend on the shape alone, so that the sums do not depend on the threads.
  constexpr int64_t kMostParts = 128, kPartElements = 8192, kPartRows = 4;
  const int64_t parts =
      std::clamp<int64_t>(std::min(rows / kPartRows, rows * n / kPartElements), 1, kMostParts);
  const DType compute = widened(input.dtype());
  std::vector<Tensor> sums, results{Tensor::empty(input.device(), input.shape(), input.dtype())};
  if (call.flag(6)) {
    for (int i = 0; i < 2; ++i) sums.push_back(Tensor::empty(input.device(), {parts, n}, compute));
  }
  const Tensor weights = weight ? as_contiguous(*weight) : Tensor();
  launch(NormBackwardTask{results[0].view({rows, n}), as_contiguous(grad), as_contiguous(input),
                          weight ? &weights : nullptr, sums.empty() ? nullptr : &sums[0],
                          sums.empty() ? nullptr : &sums[1], call.real(4), call.flag(5)});
  for (const Tensor& shares : sums) {
    results.push_back(Tensor::empty(input.device(), trailing, compute));
    launch(ReduceTask{ReduceOp::Sum, compute, results.back().view({1, n}), shares});
  }
  return results;
}

// Along the last dimension.
Result softmax_backward(const Call& call) {
  const Tensor &grad = call.tensor(0), &result = call.tensor(1);
  require(grad.shape() == result.shape(), "the shapes do not match");
  require_same_dtype({&grad, &result});
  require_supported(result.numel() > 0 && result.rank() > 0, "there are no rows");
  Tensor out = Tensor::empty(result.device(), result.shape(), result.dtype());
  launch(SoftmaxBackwardTask{out.view({out.numel() / out.size(-1), out.size(-1)}),
                             as_contiguous(grad), as_contiguous(result), call.flag(2)});
  return out;
}

}  // namespace

void draw_kept(const Tensor& kept, double rate, const Generator& generator) {
  require_supported(rate > 0 && rate < 1, "torch draws nothing at this rate");
  launch(DropoutTask{in_memory_order(kept), 1 - rate, generator});
}

// torch divides a mask of ones in its own dtype.
double kept_scale(double rate, DType dtype) {
  if (dtype == DType::Float64) return 1 / (1 - rate);
  const float scale = 1 / float(1 - rate);
  if (dtype == DType::Float16) return cast<float>(cast<Float16>(scale));
  return dtype == DType::BFloat16 ? cast<float>(cast<BFloat16>(scale)) : scale;
}

OpList gradient_ops() {
  // clang-format off
  return {
    {"activation_backward", kFloats, "grad: tensor, saved: tensor, activation: str, parameter: number", activation_backward},
    {"dropout_forward", kFloats, "input: tensor, p: number, generator: generator|none = None", dropout_forward},
    {"dropout_backward", kFloats | only(DType::Bool), "grad: tensor, kept: tensor, p: number", dropout_backward},
    {"norm_backward", kFloats, "grad: tensor, input: tensor, normalized_shape: ints, weight: tensor|none, eps: number, centered: bool, parameters: bool", norm_backward},
    {"softmax_backward", kFloats, "grad: tensor, result: tensor, logarithm: bool", softmax_backward},
  };
  // clang-format on
}

}  // namespace rt::ops
