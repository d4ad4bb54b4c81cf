// What torch does with an operand that is one number. Its kernels for the CPU and for GPUs differ.
#pragma once

#include "common/elementwise_op.h"
#include "core/device.h"
#include "core/scalar.h"

namespace rt::ops {

// Which of torch's kernels a device must agree with.
enum class Counterpart { Cpu, Gpu };

inline Counterpart counterpart_of(const Device& device) {
  return device.memory() == MemoryKind::Discrete ? Counterpart::Gpu : Counterpart::Cpu;
}

// Whether the number at `index` among the operands escapes being rounded to a half type.
bool keeps_precision(Counterpart counterpart, ElementwiseOp op, int index);

struct StepWithNumber {
  ElementwiseOp op;
  Scalar number;
};

// What to launch in place of `op` on a Python number at `index`, and on tensors of dtype `common`.
// Not for a parameter such as `alpha`, which is never rounded.
StepWithNumber step_with_number(Counterpart counterpart, ElementwiseOp op, int index, Scalar number,
                                DType common);

}  // namespace rt::ops
