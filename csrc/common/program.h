// A straight-line program over the rows of tensors, which a device runs in one pass.
//
//     square x0; mean t0; add t1 1e-6 1; rsqrt t2; mul x0 t3 -> t4 t1
//
// A step names an operation and its arguments: xN is an input, and tN the result of step N. The
// outputs follow the arrow; without one, the last step is the output. Every value is a float.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "common/elementwise_op.h"

namespace rt {

struct Program {
  static constexpr int kMaxInputs = 16, kMaxOutputs = 8, kMaxSteps = 64, kMaxArguments = kMaxArity;

  enum class Action {
    Elementwise,  // A row of common/elementwise_table.h, with all of its functor's arguments.
    ToBFloat16,   // Rounds to that precision.
    ToFloat16,
    // The rest work along the last dimension. The first four give one value for each row.
    Sum,
    Mean,
    Max,
    Min,
    LayerNorm,  // Of the first argument, without a weight. The second is epsilon, a number.
    RmsNorm,
    RotateHalf,  // The second half of the row, negated, and then the first.
  };

  struct Argument {
    enum Source { Input, Step, Number } source;
    int index;  // Into the inputs, `steps` or `numbers`.
  };

  struct Step {
    Action action;
    ElementwiseOp op;
    std::vector<Argument> arguments;
    int slot;  // Steps whose results are never needed at the same time share a slot.

    bool spans_row() const { return action >= Action::Sum; }
    bool reduces() const { return action >= Action::Sum && action <= Action::Min; }
  };

  // Throws InvalidArgument if the text is not a program. Each thread remembers the latest ones.
  static std::shared_ptr<const Program> parse(std::string_view text);

  std::vector<Step> steps;
  std::vector<double> numbers;
  std::vector<int> outputs;  // Steps.
  int inputs = 0, slots = 0;
  bool spans_rows = false;  // Whether any step does.
};

}  // namespace rt
