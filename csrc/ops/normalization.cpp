#include <limits>

#include "ops/batch_norm.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

using E = ElementwiseOp;

template <bool Logarithm>
Result softmax(const Call& call) {
  const DType dtype = call.get_or(2, call.tensor(0).dtype());
  require(is_float(dtype), "softmax needs a float dtype");
  const Tensor input =
      dtype == widened(call.tensor(0).dtype()) ? call.tensor(0) : as_dtype(call.tensor(0), dtype);
  const Dims around = shape_around(input.shape(), call.integer(1));
  Tensor out = Tensor::empty(input.device(), input.shape(), dtype);
  launch(SoftmaxTask{out.view(around), as_contiguous(input).view(around), Logarithm});
  return out;
}

// Weights and statistics share a dtype: the input's, or float32 beside a half type.
void check_parameters(const Tensor& input, const Dims& shape,
                      std::initializer_list<const Tensor*> parameters) {
  std::optional<DType> dtype;
  for (const Tensor* parameter : parameters) {
    if (!parameter) continue;
    require(parameter->shape() == shape, "a parameter has the wrong shape");
    require(parameter->dtype() == dtype.value_or(parameter->dtype()), "the dtypes differ");
    dtype = parameter->dtype();
  }
  require(!dtype || dtype == input.dtype() || dtype == widened(input.dtype()), "the dtypes differ");
}

// Over the trailing dimensions that the second argument gives.
Tensor normalize_trailing(const Call& call, const Tensor* bias, double epsilon, bool centered) {
  const Tensor& input = call.tensor(0);
  const Dims& trailing = call.get<Dims>(1);
  const Tensor* weight = call.get_if<Tensor>(2);
  const int leading = input.rank() - trailing.size();
  require(
      !trailing.empty() && leading >= 0 && input.shape().slice(leading, input.rank()) == trailing,
      "normalized_shape does not match the input");
  check_parameters(input, trailing, {weight, bias});

  const Dims rows{input.shape().slice(0, leading).product(), trailing.product()};
  const Tensor weights = weight ? as_contiguous(*weight).view({rows[1]}) : Tensor();
  const Tensor biases = bias ? as_contiguous(*bias).view({rows[1]}) : Tensor();
  Tensor out = Tensor::empty(input.device(), input.shape(), input.dtype());
  launch(NormTask{out.view(rows), as_contiguous(input).view(rows), weight ? &weights : nullptr,
                  bias ? &biases : nullptr, epsilon, centered});
  return out;
}

Result layer_norm(const Call& call) {
  return normalize_trailing(call, call.get_if<Tensor>(3), call.real(4), true);
}

// torch multiplies by each row's scale and by the weight, and then calls `contiguous`, which
// leaves the strides of dimensions of size one as the products chose them.
Dims rms_norm_strides(const Tensor& input, int row_rank, const Tensor* weight) {
  const auto laid_out = [&](const Dims& shape, const Dims& strides) {
    return Tensor::borrow(input.device(), input.bytes(), shape, strides, input.dtype());
  };
  const auto product = [&](const Tensor& a, const Tensor& b) {
    const Operand factors[] = {a, b};
    return laid_out(a.shape(), elementwise_strides(a.shape(), factors));
  };
  Dims rows = input.shape();
  std::fill(rows.end() - row_rank, rows.end(), 1);
  Tensor result = product(input, laid_out(rows, contiguous_strides(rows)));
  if (weight) result = product(result, *weight);
  return result.is_contiguous() ? result.strides() : contiguous_strides(input.shape());
}

Result rms_norm(const Call& call) {
  const Tensor& input = call.tensor(0);
  require_same_dtype({&input, call.get_if<Tensor>(2)});
  require_supported(input.numel() > 0, "the input is empty");
  require_supported(suggested_format(input) == MemoryFormat::Contiguous, "a channels-last input");
  const double usual = input.dtype() == DType::Float64 ? std::numeric_limits<double>::epsilon()
                                                       : std::numeric_limits<float>::epsilon();
  Tensor out = normalize_trailing(call, nullptr, call.has(3) ? call.real(3) : usual, false);
  if (input.strides() == out.strides()) return out;
  return out.as_strided(out.shape(),
                        rms_norm_strides(input, call.get<Dims>(1).size(), call.get_if<Tensor>(2)));
}

// torch.nn.functional hands on a bare int as normalized_shape, and torch then rejects it.
Result reject_int_shape(const Call&) { fail("normalized_shape is not a list"); }

// A vector of channels, shaped to broadcast along dimension 1 of `input`.
Tensor per_channel(const Tensor& vector, const Tensor& input) {
  Dims shape = Dims::filled(input.rank() - 1, 1);
  shape[0] = vector.numel();
  return vector.view(shape);
}

// The scale and shift are worked out on every call, so they are never stale.
Tensor batch_norm(const Tensor& input, const Tensor& mean, const Tensor& variance,
                  const Tensor* weight, const Tensor* bias, double epsilon) {
  require_supported(input.rank() >= 2 && input.numel() > 0 && epsilon > 0,
                    "the input or eps is not valid");
  check_parameters(input, {input.size(1)}, {&mean, &variance, weight, bias});

  const Tensor scale = Tensor::empty(input.device(), mean.shape(), widened(input.dtype()));
  const Tensor shift = Tensor::empty(input.device(), mean.shape(), widened(input.dtype()));
  apply_into(scale, E::norm_scale, {weight ? Operand(*weight) : 1.0, variance, epsilon});
  apply_into(shift, E::addcmul, {bias ? Operand(*bias) : 0.0, mean, scale, -1.0});
  const Dims strides = strides_like(input, batch_norm_format(input));
  Tensor out = Tensor::empty(input.device(), input.shape(), strides, input.dtype());
  apply_into(out, E::scale_shift, {input, per_channel(scale, input), per_channel(shift, input)});
  return out;
}

// torch.batch_norm takes the parameters before the statistics, and F.batch_norm after them.
template <int Statistics, int Parameters>
Result batch_norm(const Call& call) {
  const Tensor *weight = call.get_if<Tensor>(Parameters),
               *bias = call.get_if<Tensor>(Parameters + 1);
  if (call.flag(5)) {
    return batch_norm_in_training(call.tensor(0), weight, bias, call.get_if<Tensor>(Statistics),
                                  call.get_if<Tensor>(Statistics + 1), call.real(6), call.real(7));
  }
  return batch_norm(call.tensor(0), call.tensor(Statistics), call.tensor(Statistics + 1), weight,
                    bias, call.real(7));
}

Tensor normalize_groups(const Tensor& input, int64_t groups, const Tensor* weight,
                        const Tensor* bias, double epsilon) {
  require(input.rank() >= 2 && groups > 0 && input.size(1) % groups == 0,
          "the groups do not suit the input");
  require_supported(input.numel() > input.size(0) * groups, "a group has under two elements");
  check_parameters(input, {input.size(1)}, {weight, bias});

  const auto by_group = [&](const Tensor* vector) {
    return vector ? as_contiguous(*vector).view({groups, input.size(1) / groups}) : Tensor();
  };
  const Tensor weights = by_group(weight), biases = by_group(bias);
  // Channels are read where they lie if there are enough of them to fill vectors.
  const int64_t channels = input.size(1), positions = input.numel() / input.size(0) / channels;
  const MemoryFormat wanted = suggested_format(input);
  const bool channels_last =
      channels >= 16 && (wanted != MemoryFormat::Contiguous || positions == 1);
  const MemoryFormat format = channels_last ? wanted : MemoryFormat::Contiguous;
  const Dims shape = channels_last ? Dims{input.size(0), positions, groups, channels / groups}
                                   : Dims{input.size(0) * groups, channels / groups * positions};
  const auto as_stored = [&](const Tensor& dense) {
    return dense.as_strided(shape, contiguous_strides(shape));
  };
  const Tensor out = Tensor::empty(input.device(), input.shape(),
                                   format_strides(input.shape(), format), input.dtype());
  launch(NormTask{as_stored(out), as_stored(as_contiguous(input, format)),
                  weight ? &weights : nullptr, bias ? &biases : nullptr, epsilon, true});
  return as_contiguous(out, wanted);
}

Result group_norm(const Call& call) {
  return normalize_groups(call.tensor(0), call.integer(1), call.get_if<Tensor>(2),
                          call.get_if<Tensor>(3), call.real(4));
}

// Each channel is a group. The arguments are numbered as for batch_norm.
template <int Statistics, int Parameters>
Result instance_norm(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Tensor *weight = call.get_if<Tensor>(Parameters),
               *bias = call.get_if<Tensor>(Parameters + 1);
  require_supported(input.rank() >= 3 && input.numel() > 0, "the input is empty, or has no extent");
  require_supported(!call.flag(5) || !(call.has(Statistics) || call.has(Statistics + 1)),
                    "training updates the statistics in torch");
  const Tensor planar = as_contiguous(input);
  if (!call.flag(5)) {
    return batch_norm(planar, call.tensor(Statistics), call.tensor(Statistics + 1), weight, bias,
                      call.real(7));
  }
  return normalize_groups(planar, input.size(1), weight, bias, call.real(7));
}

Result prelu(const Call& call) {
  const Tensor &input = call.tensor(0), &weight = call.tensor(1);
  require_same_dtype({&input, &weight});
  require_supported(input.numel() > 0, "the input is empty");
  const int64_t slopes = weight.numel();
  require(weight.rank() <= 1 && (slopes == 1 || (input.rank() > 1 && input.size(1) == slopes)),
          "the weight does not have one value, or one for each channel");
  Dims shape = Dims::filled(input.rank(), 1);
  if (input.rank() > 1) shape[1] = slopes;
  return apply(E::leaky_relu, {input, weight.view(shape)});
}

}  // namespace

OpList normalization_ops() {
  // clang-format off
  constexpr const char* kSoftmax = "input: tensor, dim: int, dtype: dtype|none = None, *, _stacklevel: int = 3";
  return {
    {"softmax", kNumbers, kSoftmax, softmax<false>},
    {"log_softmax", kNumbers, kSoftmax, softmax<true>},
    {"layer_norm", kFloats, "input: tensor, normalized_shape: int, *, weight: tensor|none, bias: tensor|none, eps: number", reject_int_shape},
    {"layer_norm", kFloats, "input: tensor, normalized_shape: ints, weight: tensor|none = None, bias: tensor|none = None, eps: number = 1e-5, cudnn_enable: bool = True", layer_norm},
    {"rms_norm", kFloats, "input: tensor, normalized_shape: int, *, weight: tensor|none, eps: number|none", reject_int_shape},
    {"rms_norm", kFloats, "input: tensor, normalized_shape: ints, weight: tensor|none = None, eps: number|none = None", rms_norm},
    {"group_norm", kFloats, "input: tensor, num_groups: int, weight: tensor|none = None, bias: tensor|none = None, eps: number = 1e-5, cudnn_enabled: bool = True", group_norm},
    {"batch_norm", kFloats, "input: tensor, running_mean: tensor|none, running_var: tensor|none, *, weight: tensor|none, bias: tensor|none, training: bool, momentum: number, eps: number", batch_norm<1, 3>},
    {"batch_norm", kFloats, "input: tensor, weight: tensor|none, bias: tensor|none, running_mean: tensor|none, running_var: tensor|none, training: bool, momentum: number, eps: number, cudnn_enabled: bool", batch_norm<3, 1>},
    {"instance_norm", kFloats, "input: tensor, *, running_mean: tensor|none, running_var: tensor|none, weight: tensor|none, bias: tensor|none, use_input_stats: bool, momentum: number, eps: number", instance_norm<1, 3>},
    {"instance_norm", kFloats, "input: tensor, weight: tensor|none, bias: tensor|none, running_mean: tensor|none, running_var: tensor|none, use_input_stats: bool, momentum: number, eps: number, cudnn_enabled: bool", instance_norm<3, 1>},
    {"prelu", kFloats, "input: tensor, weight: tensor", prelu},
  };
  // clang-format on
}

}  // namespace rt::ops
