// Attention with dropout, and the backward pass of any attention.
#include "common/gradient_tasks.h"
#include "ops/attention.h"
#include "ops/dropout.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

AttentionOperands operands_of(const Heads& heads, const Tensor* kept, double rate) {
  const DType dtype = heads.query.dtype();
  require_supported(!is_half(dtype), "no kernel for this dtype");
  return {heads.query,
          heads.key,
          heads.value,
          heads.mask_or_null(),
          kept,
          heads.scale,
          kept ? kept_scale(rate, dtype) : 1,
          heads.causal};
}

Dims scores_shape(const Heads& heads) {
  Dims shape = heads.result_shape;
  shape.back() = heads.key.size(2);
  return shape;
}

// The result, which is contiguous as that of torch's unfused kernel is, and what dropout kept.
Result attention_forward(const Call& call) {
  const Heads heads(call);
  const double rate = call.real(4);
  Device& device = heads.query.device();
  std::vector<Tensor> results{Tensor::empty(device, heads.result_shape, heads.query.dtype())};
  if (rate != 0) results.push_back(Tensor::empty(device, scores_shape(heads), DType::Bool));
  const Tensor kept = rate != 0 ? heads.like_query(results[1]) : Tensor();
  const AttentionOperands operands = operands_of(heads, rate != 0 ? &kept : nullptr, rate);
  if (rate != 0) draw_kept(kept, rate, call.get<Generator>(8));
  launch(AttentionForwardTask{heads.like_query(results[0]), operands});
  return results;
}

// In the operand's own layout, which is usually a transpose that the next step undoes.
Tensor empty_gradient(const Tensor& operand) {
  const Dims strides =
      operand.rank() <= 4 ? strides_like(operand) : contiguous_strides(operand.shape());
  return Tensor::empty(operand.device(), operand.shape(), strides, operand.dtype());
}

// The gradient of the keys or the values, which the kernel gives in `shares` for each head.
class SharedGradient {
 public:
  SharedGradient(const Tensor& given, const Tensor& as_heads, int64_t shares)
      : given_shape_(given.shape()), shares_(shares) {
    require_supported(given.numel() == as_heads.numel(), "the keys or values are broadcast");
    Dims shape = as_heads.shape();
    shape[1] *= shares;
    parts = shares == 1 ? empty_gradient(given).view(shape)
                        : Tensor::empty(given.device(), shape, given.dtype());
  }

  Tensor total() const {
    if (shares_ == 1) return parts.view(given_shape_);
    const int64_t heads = parts.size(0) * parts.size(1) / shares_;
    const int64_t elements = parts.size(2) * parts.size(3);
    Tensor sum = Tensor::empty(parts.device(), given_shape_, parts.dtype());
    launch(ReduceTask{ReduceOp::Sum, sum.dtype(), sum.view({heads, 1, elements}),
                      parts.view({heads, shares_, elements})});
    return sum;
  }

  Tensor parts;

 private:
  const Dims given_shape_;
  const int64_t shares_;
};

// The gradients of the query, the key and the value, and if asked that of the broadcast mask.
Result attention_backward(const Call& call) {
  const Heads heads(call);
  const Tensor &grad = call.tensor(8), *drawn = call.get_if<Tensor>(9);
  require_same_dtype({&heads.query, &grad});
  require(grad.shape() == heads.result_shape, "the gradient does not match");
  require(!drawn || (drawn->dtype() == DType::Bool && drawn->shape() == scores_shape(heads)),
          "dropout's mask does not match");
  require(!call.flag(10) || !heads.causal, "there is no mask");

  // Few long heads are split, to give every thread work. That depends on the shape alone, so that
  // the sums do not depend on the threads.
  constexpr int64_t kEnoughJobs = 16, kFewestQueries = 192;
  const Tensor& query = heads.query;
  const int64_t parts = std::min(ceil_div(kEnoughJobs, query.size(0) * query.size(1)),
                                 std::max<int64_t>(query.size(2) / kFewestQueries, 1));
  const int64_t shares = parts * query.size(1) / heads.key.size(1);
  const SharedGradient key(call.tensor(1), heads.key, shares);
  const SharedGradient value(call.tensor(2), heads.value, shares);
  const Tensor out = empty_gradient(call.tensor(0));
  const Tensor kept = drawn ? heads.like_query(as_contiguous(*drawn)) : Tensor();
  const Tensor mask =
      call.flag(10) ? Tensor::empty(grad.device(), scores_shape(heads), grad.dtype()) : Tensor();
  const Tensor masks = mask.defined() ? heads.like_query(mask) : Tensor();
  launch(AttentionBackwardTask{out.view(query.shape()), key.parts, value.parts,
                               mask.defined() ? &masks : nullptr, heads.like_query(grad),
                               operands_of(heads, drawn ? &kept : nullptr, call.real(4))});
  std::vector<Tensor> results{out, key.total(), value.total()};
  if (mask.defined()) results.push_back(mask);
  return results;
}

}  // namespace

OpList attention_gradient_ops() {
  constexpr DTypeSet kDTypes = kFloats | only(DType::Bool);
  // clang-format off
  return {
    {"attention_forward", kDTypes, "query: tensor, key: tensor, value: tensor, attn_mask: tensor|none, dropout_p: number, is_causal: bool, scale: number|none, enable_gqa: bool, generator: generator|none = None", attention_forward},
    {"attention_backward", kDTypes, "query: tensor, key: tensor, value: tensor, attn_mask: tensor|none, dropout_p: number, is_causal: bool, scale: number|none, enable_gqa: bool, grad: tensor, kept: tensor|none, mask_gradient: bool", attention_backward},
  };
  // clang-format on
}

}  // namespace rt::ops
