// One step of an optimizer, for many parameters at once.
#pragma once

#include "common/kernels.h"

namespace rt {

// Dense tensors of one layout, all float32 or all float64. State that is not kept is undefined.
struct ParameterUpdate {
  Tensor parameter, gradient;
  Tensor momentum, squares, largest_squares;
  double step = 0;  // Adam's count, with this step in it.
};

// The options mean what they do in torch.optim. Only gradients may share memory.
struct OptimizerStepTask {
  enum Rule { Sgd, Adam } rule;
  std::span<const ParameterUpdate> updates;
  double lr, weight_decay;
  bool maximize;

  double momentum = 0, dampening = 0;
  bool nesterov = false;

  double beta1 = 0, beta2 = 0, eps = 0;
  bool decoupled_weight_decay = false;
};

}  // namespace rt
