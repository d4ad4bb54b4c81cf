#pragma once

#include "ops/op.h"

namespace rt::ops {

// The first eight arguments of a call with attention's signature, checked, and with the tensors as
// AttentionTask takes them. The rate of dropout is left to the caller.
struct Heads {
  explicit Heads(const Call& call);

  // A tensor with the query's dimensions before the last two.
  Tensor like_query(const Tensor& tensor) const;
  const Tensor* mask_or_null() const { return mask.defined() ? &mask : nullptr; }

  Tensor query, key, value, mask;
  double scale;
  bool causal;
  Dims leading, key_leading;  // The dimensions before the last two, as they were given.
  Dims result_shape;
};

}  // namespace rt::ops
