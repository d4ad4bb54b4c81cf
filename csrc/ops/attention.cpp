#include "ops/attention.h"

#include <cmath>

#include "ops/dropout.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

// Whether torch would use its fused kernel, whose result has the layout of the query.
bool keeps_query_layout(const Tensor& query, const Tensor& key, const Tensor& value,
                        const Tensor* mask, bool grouped) {
  for (const Tensor* tensor : {&query, &key, &value}) {
    if (tensor->rank() != 4 || tensor->stride(3) != 1 || tensor->size(3) != query.size(3) ||
        tensor->size(0) != query.size(0) || (!grouped && tensor->size(1) != query.size(1))) {
      return false;
    }
  }
  return !mask || mask->rank() == 2 || mask->rank() == 4;
}

// [batch, heads, positions, features], with every dimension before the heads in the batch.
Tensor as_heads(const Tensor& tensor, Dims leading, const Dims& matrix) {
  const int64_t heads = leading.empty() ? 1 : leading.back(), batch = leading.product() / heads;
  for (int64_t size : matrix) leading.push_back(size);
  return reshape(tensor.expand(leading), {batch, heads, matrix[0], matrix[1]});
}

Result attention(const Call& call, bool skips_hidden) {
  require_supported(call.real(4) == 0, kDrawsRandomNumbers);
  const Heads heads(call);
  const Tensor& query = call.tensor(0);
  const Dims& shape = heads.result_shape;
  const bool like_query = keeps_query_layout(query, call.tensor(1), call.tensor(2),
                                             call.get_if<Tensor>(3), call.flag(7));
  Tensor out =
      Tensor::empty(query.device(), shape,
                    like_query ? strides_like(query) : contiguous_strides(shape), query.dtype());
  launch(AttentionTask{heads.like_query(out), heads.query, heads.key, heads.value,
                       heads.mask_or_null(), heads.scale, heads.causal, skips_hidden});
  return out;
}

}  // namespace

Heads::Heads(const Call& call) : causal(call.flag(5)) {
  const Tensor &query = call.tensor(0), &key = call.tensor(1), &value = call.tensor(2);
  const Tensor* mask = call.get_if<Tensor>(3);
  const bool grouped = call.flag(7);
  require_same_dtype({&query, &key, &value});
  require(is_float(query.dtype()), "attention needs a float dtype");
  require_supported(query.numel() > 0 && key.numel() > 0 && value.numel() > 0, "an input is empty");
  require_supported(!mask || (!causal && mask->rank() >= 2 &&
                              (only(mask->dtype()) &
                               (only(DType::Bool) | only(DType::Float32) | only(query.dtype())))),
                    "the mask is not valid");
  const int64_t queries = query.size(-2), keys = key.size(-2), features = query.size(-1);
  require(key.size(-1) == features && value.size(-2) == keys, "the shapes do not match");
  scale = call.has(6) ? call.real(6) : 1 / std::sqrt(features);
  require_supported(scale > 1e-30 && scale < 1e30, "the scale is not an ordinary positive number");

  leading = query.shape().slice(0, query.rank() - 2);
  key_leading = leading;
  if (grouped) {
    require(query.size(-3) % key.size(-3) == 0 && key.size(-3) == value.size(-3),
            "the heads do not match");
    key_leading.back() = key.size(-3);
  }
  for (const Tensor* tensor : {&key, &value}) {
    const Dims own = tensor->shape().slice(0, tensor->rank() - 2);
    require_supported(broadcast_shapes(own, key_leading) == key_leading, "the query is broadcast");
  }
  result_shape = query.shape();
  result_shape.back() = value.size(-1);
  this->query = like_query(query);
  this->key = as_heads(key, key_leading, {keys, features});
  this->value = as_heads(value, key_leading, {keys, value.size(-1)});
  if (mask) this->mask = as_heads(*mask, leading, {queries, keys});
}

Tensor Heads::like_query(const Tensor& tensor) const {
  return as_heads(tensor, leading, {tensor.size(-2), tensor.size(-1)});
}

Op attention_op(const char* name, bool skips_hidden) {
  return {name, kFloats | only(DType::Bool),
          "query: tensor, key: tensor, value: tensor, attn_mask: tensor|none = None, "
          "dropout_p: number = 0, is_causal: bool = False, *, scale: number|none = None, "
          "enable_gqa: bool = False",
          [skips_hidden](const Call& call) { return attention(call, skips_hidden); }};
}

OpList attention_ops() { return {attention_op("scaled_dot_product_attention", false)}; }

}  // namespace rt::ops
