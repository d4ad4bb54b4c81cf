// The tasks of a training step that are not about images. Their tensors are contiguous and of one
// float dtype, unless a task says otherwise. `grad` is the gradient of the forward result.
#pragma once

#include "common/kernels.h"

namespace rt {

enum class Activation {
  // These are differentiated at their result.
  Relu,
  Sigmoid,
  Tanh,
  // These at their input.
  LeakyRelu,
  Elu,
  Gelu,
  GeluTanh,
  Silu,
  Mish,
  HardSwish,
  // At the bools that DropoutTask drew. Being linear, it is its own backward pass.
  Dropout,
};

// out = grad * the activation's slope at `saved`, for three vectors.
struct ActivationBackwardTask {
  Activation activation;
  const Tensor& out;
  const Tensor& grad;
  const Tensor& saved;
  double parameter;  // The negative slope, alpha, or what dropout multiplies by.
};

// Fills the bools of `out` as torch's `bernoulli_(probability)` would.
struct DropoutTask {
  const Tensor& out;
  double probability;
  Generator generator;
};

// The gradient of NormTask's [rows, n] input. The weight is null or [n], of any float dtype.
// `weight_sums` and `bias_sums` are both null, or [parts, n] in the dtype computed in: the rows are
// split evenly, and each part gets its share of the parameter's gradient.
struct NormBackwardTask {
  const Tensor& out;
  const Tensor& grad;
  const Tensor& input;
  const Tensor* weight;
  const Tensor* weight_sums;
  const Tensor* bias_sums;
  double epsilon;
  bool centered;
};

// The gradient of the [rows, n] input that SoftmaxTask turned into `result`.
struct SoftmaxBackwardTask {
  const Tensor& out;
  const Tensor& grad;
  const Tensor& result;
  bool logarithm;
};

// What the rows of a cross-entropy are scored against. The classes are in range, or ignored.
struct Labels {
  std::span<const int64_t> classes;
  int64_t ignored;
  const Tensor* weight;  // Null, or [n] in the dtype computed in.
  double smoothing;
};

// The float64 loss of each of [rows, n] log-probabilities.
struct CrossEntropyTask {
  const Tensor& out;
  const Tensor& log_probabilities;
  const Labels& labels;
};

// The gradient of the logits. `grad` is float64 [rows], with any stride.
struct CrossEntropyBackwardTask {
  const Tensor& out;
  const Tensor& grad;
  const Tensor& log_probabilities;
  const Labels& labels;
  double divisor;  // Of `grad`.
};

// AttentionTask's operands, in float32 or float64 and with any strides. `kept` is null, or
// contiguous bools for [batch, heads, queries, keys]: the other weights are dropped, and these are
// multiplied by `kept_scale`.
struct AttentionOperands {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  const Tensor* mask;
  const Tensor* kept;
  double scale, kept_scale;
  bool causal;
};

struct AttentionForwardTask {
  const Tensor& out;
  const AttentionOperands& operands;
};

// `out` is the query's gradient. Those of the key and the value have `parts` heads for each query
// head, which split its queries evenly, and are left for the caller to add up. The mask's is null,
// or contiguous and not broadcast. The others have any strides.
struct AttentionBackwardTask {
  const Tensor& out;
  const Tensor& key_gradient;
  const Tensor& value_gradient;
  const Tensor* mask_gradient;
  const Tensor& grad;
  const AttentionOperands& operands;
};

}  // namespace rt
