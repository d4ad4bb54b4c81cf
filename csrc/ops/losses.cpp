// Cross-entropy of [rows, classes] logits against class numbers.
#include <cmath>

#include "common/gradient_tasks.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace rt::ops {
namespace {

// The arguments of F.cross_entropy, checked. The first may be logits or log-probabilities.
class Loss {
 public:
  explicit Loss(const Call& call) : scores(call.tensor(0)) {
    const Tensor &target = call.tensor(1), *weight = call.get_if<Tensor>(2);
    const std::string_view reduction = call.get<std::string_view>(4);
    const double smoothing = call.real(5);
    require_supported(scores.rank() == 2 && scores.numel() > 0 && is_float(scores.dtype()),
                      "the input is not a matrix of logits");
    require_supported(target.dtype() == DType::Int64, "the target is not class numbers");
    require_supported(reduction == "none" || reduction == "sum" || reduction == "mean",
                      "the reduction is not a usual one");
    require_supported(smoothing >= 0 && smoothing <= 1, "label_smoothing is out of range");
    require(target.shape() == Dims{scores.size(0)}, "the target does not match the input");
    require(!weight || weight->shape() == Dims{scores.size(1)}, "there is not a weight a class");
    require_same_dtype({&scores, weight});

    classes_ = integers_in(target);
    if (weight) weight_ = as_contiguous(as_dtype(*weight, widened(scores.dtype())));
    labels = {classes_, call.integer(3), weight ? &weight_ : nullptr, smoothing};
    reduces = reduction != "none";
    const double total = total_weight();
    divisor = reduction == "mean" ? total : 1;
  }
  Loss(const Loss&) = delete;

  const Tensor& scores;
  Labels labels;
  bool reduces;
  double divisor;

 private:
  // NaN if no row has any, as torch's mean then is, smoothed or not. Checks the classes on the way.
  double total_weight() const {
    double total = 0;
    bool any = false;
    for (const int64_t label : classes_) {
      if (label == labels.ignored) continue;
      require(label >= 0 && label < scores.size(1), "a target is out of range");
      total += labels.weight ? item(weight_.select(0, label)).as<double>() : 1;
      any |= total != 0;
    }
    return any ? total : NAN;
  }

  std::vector<int64_t> classes_;
  Tensor weight_;
};

// The loss, and the log-probabilities.
std::vector<Tensor> cross_entropy(const Call& call) {
  const Loss loss(call);
  const Tensor& logits = loss.scores;
  const Dims rows{logits.size(0)}, around = shape_around(logits.shape(), 1);
  const Tensor logarithms = Tensor::empty(logits.device(), logits.shape(), logits.dtype());
  launch(SoftmaxTask{logarithms.view(around), as_contiguous(logits).view(around), true});
  Tensor losses = Tensor::empty(logits.device(), rows, DType::Float64);
  launch(CrossEntropyTask{losses, logarithms, loss.labels});
  if (loss.reduces) {
    const Tensor total = Tensor::empty(logits.device(), {1}, DType::Float64);
    launch(ReduceTask{ReduceOp::Sum, DType::Float64, total, losses, nullptr, loss.divisor});
    losses = total.view({});
  }
  return {as_dtype(losses, logits.dtype()), logarithms};
}

Result cross_entropy_backward(const Call& call) {
  const Loss loss(call);
  const Tensor& logarithms = loss.scores;
  const Tensor grad = as_dtype(call.tensor(6), DType::Float64).expand({logarithms.size(0)});
  Tensor out = Tensor::empty(logarithms.device(), logarithms.shape(), logarithms.dtype());
  launch(CrossEntropyBackwardTask{out, grad, as_contiguous(logarithms), loss.labels, loss.divisor});
  return out;
}

}  // namespace

OpList loss_ops() {
  constexpr DTypeSet kDTypes = kFloats | only(DType::Int64);
  // clang-format off
  return {
    {"cross_entropy", kDTypes, "input: tensor, target: tensor, *, weight: tensor|none, ignore_index: int, reduction: str, label_smoothing: number, size_average: none, reduce: none", [](const Call& call) { return cross_entropy(call)[0]; }},
    {"cross_entropy_forward", kDTypes, "input: tensor, target: tensor, weight: tensor|none, ignore_index: int, reduction: str, label_smoothing: number", cross_entropy},
    {"cross_entropy_backward", kDTypes, "log_probabilities: tensor, target: tensor, weight: tensor|none, ignore_index: int, reduction: str, label_smoothing: number, grad: tensor", cross_entropy_backward},
  };
  // clang-format on
}

}  // namespace rt::ops
