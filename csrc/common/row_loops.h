#pragma once

#include "common/fused_tasks.h"

namespace rt {

// As LoopNest, for the many tensors of a program: its inputs, and then its outputs. Loop 0 runs
// along the rows, and there are at least two loops.
class RowLoops {
 public:
  static constexpr int kMaxTensors = Program::kMaxInputs + Program::kMaxOutputs;

  explicit RowLoops(const RowProgramTask& task);

  std::span<const Tensor* const> tensors() const { return {tensors_, size_t(count_)}; }
  int depth() const { return depth_; }
  int64_t size(int level) const { return loops_[level].size; }
  int64_t stride(int level, int tensor) const { return loops_[level].stride[tensor]; }

  // The number of iterations of the loops from `level` outwards.
  int64_t count(int level) const {
    int64_t total = 1;
    for (; level < depth_; ++level) total *= size(level);
    return total;
  }

  // Rows stay whole, and in their place, if a step spans them or an output has one value each.
  bool whole_rows;

 private:
  struct Loop {
    int64_t size, stride[kMaxTensors];
  };

  void join();

  const Tensor* tensors_[kMaxTensors];
  Loop loops_[kMaxRank];
  int count_ = 0, depth_ = 0;
};

}  // namespace rt
