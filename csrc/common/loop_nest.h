#pragma once

#include <array>

#include "common/elementwise_op.h"
#include "core/tensor.h"

namespace rt {

// Nested loops that walk several strided operands in step. Loop 0 is the innermost.
class LoopNest {
 public:
  static constexpr int kMaxOperands = 1 + kMaxArity;
  using Offsets = std::array<int64_t, kMaxOperands>;  // In elements, one per operand.

  struct Loop {
    int64_t size;
    Offsets stride;
  };

  // Adds a loop around those added so far.
  void add(int64_t size, const Offsets& stride) {
    if (size != 1) loops_[depth_++] = {size, stride};
  }

  // Loops over `shape`, to which every non-null operand must broadcast.
  static LoopNest over(const Dims& shape, const Tensor* const* operands, int count);

  // Orders the loops by one operand's strides, then joins those that run on into each other.
  void simplify(int leading_operand);

  void swap(int first, int second) { std::swap(loops_[first], loops_[second]); }

  int depth() const { return depth_; }
  // Past the depth, loops of one step.
  const Loop& operator[](int level) const { return level < depth_ ? loops_[level] : kSingleStep; }

  // The number of iterations of the loops from `level` outwards.
  int64_t count(int level = 0) const {
    int64_t total = 1;
    for (; level < depth_; ++level) total *= loops_[level].size;
    return total;
  }

  // Where each operand is at iteration `index` of the loops from `level` outwards.
  Offsets offsets(int64_t index, int level = 0) const {
    Offsets result{};
    for (; level < depth_; ++level) {
      const Loop& loop = loops_[level];
      const int64_t outer = index < loop.size ? 0 : index / loop.size;
      const int64_t step = index - outer * loop.size;
      for (int i = 0; i < kMaxOperands; ++i) result[i] += step * loop.stride[i];
      index = outer;
    }
    return result;
  }

 private:
  static constexpr Loop kSingleStep{1, {}};
  int depth_ = 0;
  Loop loops_[kMaxRank];
};

}  // namespace rt
