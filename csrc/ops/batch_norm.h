// What batch norm in inference and in training share.
#pragma once

#include "ops/value.h"

namespace rt::ops {

// The layout that torch gives its result.
MemoryFormat batch_norm_format(const Tensor& input);

// Any but the input may be null. It updates the running statistics.
Tensor batch_norm_in_training(const Tensor& input, const Tensor* weight, const Tensor* bias,
                              const Tensor* running_mean, const Tensor* running_variance,
                              double momentum, double epsilon);

}  // namespace rt::ops
