// Batch, group and instance norm in training: a forward pass that also gives its statistics, and
// the backward pass from those.
#include "ops/batch_norm.h"

#include "common/image_gradient_tasks.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/strides.h"
#include "ops/wide_floats.h"

namespace rt::ops {
namespace {

// A norm's input as the tasks see it.
class Layout {
 public:
  // `kind` is "batch", "instance" or "group". Only the last reads `groups`.
  Layout(const Tensor& input, std::string_view kind, int64_t groups) : input_(input) {
    require_supported(input.device().memory() == MemoryKind::Host,
                      "the device has no kernel for this operation");
    require_supported(!is_half(input.dtype()), "no kernel for this dtype");
    require_supported(input.rank() >= 2 && input.numel() > 0, "the input is empty, or a vector");
    const int64_t images = input.size(0), channels = input.size(1);
    const int64_t positions = input.numel() / images / channels;
    const int64_t samples = kind == "batch" ? 1 : images;
    statistics = {samples, kind == "group" ? groups : channels};
    require(statistics[1] > 0 && channels % statistics[1] == 0, "the groups do not suit the input");
    format_ = kind == "batch"   ? batch_norm_format(input)
              : kind == "group" ? suggested_format(input)
                                : MemoryFormat::Contiguous;
    const int64_t inner = format_ == MemoryFormat::Contiguous ? positions : 1;
    shape_ = {samples, images / samples * positions / inner, channels, inner};
  }

  Tensor stored(const Tensor& like_input) const {
    require(like_input.shape() == input_.shape() && like_input.dtype() == input_.dtype(),
            "the gradient does not match the input");
    return as_contiguous(like_input, format_).as_strided(shape_, contiguous_strides(shape_));
  }
  Tensor new_images() const {
    const Dims& shape = input_.shape();
    return Tensor::empty(input_.device(), shape, format_strides(shape, format_), input_.dtype());
  }
  Tensor empty(const Dims& shape) const {
    return Tensor::empty(input_.device(), shape, input_.dtype());
  }

  // Undefined for null.
  Tensor per_channel(const Tensor* vector) const {
    if (!vector) return {};
    require_supported(vector->shape() == Dims{shape_[2]} && vector->dtype() == input_.dtype(),
                      "a parameter has another shape or dtype than the input's channels");
    return as_contiguous(*vector);
  }

  Dims statistics;

 private:
  const Tensor& input_;
  MemoryFormat format_;
  Dims shape_;
};

const Tensor* or_null(const Tensor& tensor) { return tensor.defined() ? &tensor : nullptr; }

// The result, the means and the variances.
std::vector<Tensor> normalize(const Layout& layout, const Tensor& input, const Tensor* weight,
                              const Tensor* bias, const Tensor* running_mean,
                              const Tensor* running_variance, double momentum, double epsilon) {
  require_supported(input.numel() > layout.statistics.product() && epsilon > 0,
                    "a group has under two elements, or eps is not positive");
  require_supported(!running_mean == !running_variance, "one running statistic is missing");
  for (const Tensor* running : {running_mean, running_variance}) {
    require_supported(!running || (layout.per_channel(running).bytes() == running->bytes() &&
                                   layout.statistics == Dims{1, running->numel()}),
                      "the running statistics have gaps, or are not a batch's");
  }
  const Tensor out = layout.new_images();
  const Tensor mean = layout.empty(layout.statistics), variance = layout.empty(layout.statistics);
  launch(BatchNormTask{layout.stored(out),
                       layout.stored(input),
                       or_null(layout.per_channel(weight)),
                       or_null(layout.per_channel(bias)),
                       {mean, variance, epsilon},
                       running_mean,
                       running_variance,
                       momentum});
  return {out, mean, variance};
}

Result channel_norm(const Call& call) {
  const Layout layout(call.tensor(0), call.get<std::string_view>(1), call.integer(2));
  return normalize(layout, call.tensor(0), call.get_if<Tensor>(4), call.get_if<Tensor>(5),
                   call.get_if<Tensor>(6), call.get_if<Tensor>(7), call.real(8), call.real(3));
}

// The gradients of the weight, of the bias, and if it is wanted of the input.
Result channel_norm_backward(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Layout layout(input, call.get<std::string_view>(1), call.integer(2));
  const Tensor mean = as_contiguous(call.tensor(5)).view(layout.statistics);
  const Tensor variance = as_contiguous(call.tensor(6)).view(layout.statistics);
  const Dims each_sample{layout.statistics[0], input.size(1)};
  std::vector<Tensor> results{layout.empty(each_sample), layout.empty(each_sample)};
  if (call.flag(9)) results.push_back(layout.new_images());
  const Tensor grad_input = call.flag(9) ? layout.stored(results[2]) : Tensor();
  launch(BatchNormBackwardTask{results[0],
                               results[1],
                               or_null(grad_input),
                               layout.stored(call.tensor(7)),
                               layout.stored(input),
                               or_null(layout.per_channel(call.get_if<Tensor>(4))),
                               {mean, variance, call.real(3)},
                               call.flag(8)});
  for (Tensor& shares : std::span(results).first(2)) {
    const Tensor total = shares.size(0) == 1 ? shares : layout.empty({1, shares.size(1)});
    if (shares.size(0) > 1) launch(ReduceTask{ReduceOp::Sum, input.dtype(), total, shares});
    shares = total.select(0, 0);
  }
  return results;
}

}  // namespace

MemoryFormat batch_norm_format(const Tensor& input) {
  using enum MemoryFormat;
  if (input.is_contiguous()) return Contiguous;
  if (input.rank() != 4 && input.rank() != 5) return Contiguous;
  const MemoryFormat last = input.rank() == 4 ? ChannelsLast : ChannelsLast3d;
  return strides_match(input.shape(), input.strides(), format_strides(input.shape(), last))
             ? last
             : suggested_format(input);
}

Tensor batch_norm_in_training(const Tensor& input, const Tensor* weight, const Tensor* bias,
                              const Tensor* running_mean, const Tensor* running_variance,
                              double momentum, double epsilon) {
  return normalize(Layout(input, "batch", 0), input, weight, bias, running_mean, running_variance,
                   momentum, epsilon)[0];
}

OpList batch_norm_ops() {
  // clang-format off
  return {
    {"channel_norm", kWideFloats, "input: tensor, kind: str, groups: int, eps: number, weight: tensor|none, bias: tensor|none, running_mean: tensor|none = None, running_var: tensor|none = None, momentum: number = 0", channel_norm},
    {"channel_norm_backward", kWideFloats, "input: tensor, kind: str, groups: int, eps: number, weight: tensor|none, mean: tensor, variance: tensor, grad: tensor, constant: bool, needs_input: bool", channel_norm_backward},
  };
  // clang-format on
}

}  // namespace rt::ops
