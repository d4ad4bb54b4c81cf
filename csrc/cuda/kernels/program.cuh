// An elementwise Program of one input, evaluated on one float at a time: a matmul's activation.
//
// A step takes some 70 instructions besides its arithmetic, which suits the few results of a long
// sum. row_program.cu is for whole tensors.
#pragma once

#include "common/program.h"
#include "cuda/kernels/elementwise.cuh"

namespace rt::cuda {

// Out of line, so that a file has one copy of all the operations.
inline RT_DEVICE_CALL float operation_once(ElementwiseOp op, float a, float b, float c, float d,
                                           float e) {
  float values[kMaxArity][1] = {{a}, {b}, {c}, {d}, {e}};
  apply_operation<1>(op, values);
  return values[0][0];
}

// Part of a kernel's arguments.
class Activation {
 public:
  static constexpr int kMostSteps = 16, kSlots = 4;

  // A program that does not fit can follow the kernel, as a RowProgramTask whose input is its
  // output. Null stands for no activation.
  static bool fits(const Program* program) {
    return !program || (program->steps.size() <= kMostSteps && program->slots <= kSlots);
  }

  static Activation of(const Program* program) {
    Activation activation{};
    if (!program) return activation;
    require(fits(program) && program->inputs <= 1 && !program->spans_rows,
            "the program is no activation");
    // No later step can matter.
    activation.count_ = program->outputs[0] + 1;
    for (int index = 0; index < activation.count_; ++index) {
      const Program::Step& given = program->steps[index];
      Step& step = activation.steps_[index];
      step = {uint8_t(given.action), uint8_t(given.op), uint8_t(given.slot), {}, {}};
      for (int i = 0; const auto [source, which] : given.arguments) {
        if (source == Program::Argument::Number) step.numbers[i] = program->numbers[which];
        step.sources[i++] = source == Program::Argument::Step    ? program->steps[which].slot
                            : source == Program::Argument::Input ? kInput
                                                                 : kNumber;
      }
    }
    return activation;
  }

  RT_DEVICE float operator()(float x) const {
    // Not an array, which a variable index would put in local memory.
    float first = 0, second = 0, third = 0, fourth = 0, result = x;
#pragma unroll 1
    for (int index = 0; index < count_; ++index) {
      const Step& step = steps_[index];
      const auto argument = [&](int i) {
        const uint32_t source = step.sources[i];
        const float slot =
            source & 2 ? (source & 1 ? +fourth : +third) : (source & 1 ? +second : +first);
        return source == kInput ? x : source == kNumber ? step.numbers[i] : slot;
      };
      result = argument(0);
      if (step.action == uint8_t(Program::Action::Elementwise)) {
        result = operation_once(ElementwiseOp(step.op), result, argument(1), argument(2),
                                argument(3), argument(4));
      } else if (step.action == uint8_t(Program::Action::ToBFloat16)) {
        result = convert<float>(convert<BFloat16>(result));
      } else {
        result = convert<float>(convert<Float16>(result));
      }
      if (step.slot == 0) first = result;
      if (step.slot == 1) second = result;
      if (step.slot == 2) third = result;
      if (step.slot == 3) fourth = result;
    }
    return result;
  }

 private:
  static constexpr uint8_t kInput = kSlots, kNumber = kSlots + 1;

  struct Step {
    uint8_t action, op, slot, sources[kMaxArity];
    float numbers[kMaxArity];
  };

  int count_;
  Step steps_[kMostSteps];
};

}  // namespace rt::cuda
