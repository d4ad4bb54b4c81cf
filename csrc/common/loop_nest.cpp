#include "common/loop_nest.h"

namespace rt {

LoopNest LoopNest::over(const Dims& shape, const Tensor* const* operands, int count) {
  LoopNest nest;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    Offsets stride{};
    for (int i = 0; i < count; ++i) {
      if (!operands[i]) continue;
      const int own_dim = dim - (shape.size() - operands[i]->rank());
      if (own_dim >= 0 && operands[i]->shape()[own_dim] != 1) {
        stride[i] = operands[i]->strides()[own_dim];
      }
    }
    nest.add(shape[dim], stride);
  }
  return nest;
}

void LoopNest::simplify(int leading_operand) {
  // Unsigned, less one: a broadcast loop goes outermost.
  const auto key = [&](int level) { return uint64_t(loops_[level].stride[leading_operand]) - 1; };
  for (int sorted = 1; sorted < depth_; ++sorted) {
    for (int level = sorted; level > 0 && key(level) < key(level - 1); --level) {
      swap(level, level - 1);
    }
  }
  int last = 0;
  for (int level = 1; level < depth_; ++level) {
    Loop& inner = loops_[last];
    bool runs_on = true;
    for (int i = 0; i < kMaxOperands; ++i) {
      runs_on &= loops_[level].stride[i] == inner.stride[i] * inner.size;
    }
    if (runs_on) {
      inner.size *= loops_[level].size;
    } else {
      loops_[++last] = loops_[level];
    }
  }
  depth_ = std::min(depth_, last + 1);
}

}  // namespace rt
