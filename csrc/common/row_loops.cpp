#include "common/row_loops.h"

namespace rt {

RowLoops::RowLoops(const RowProgramTask& task) {
  for (const Tensor& input : task.inputs) tensors_[count_++] = &input;
  for (const Tensor& output : task.outputs) tensors_[count_++] = &output;
  const int rank = task.shape.size(), first_output = task.inputs.size();
  const auto narrow = [&](const Tensor& output) { return output.numel() < task.shape.product(); };
  whole_rows = task.program.spans_rows || std::ranges::any_of(task.outputs, narrow);

  for (int back = 1; back <= rank; ++back) {
    if (task.shape[rank - back] == 1 && !(whole_rows && back == 1)) continue;
    Loop& loop = loops_[depth_];
    loop.size = task.shape[rank - back];
    for (int i = 0; i < count_; ++i) {
      const int dim = tensors_[i]->rank() - back;
      loop.stride[i] = dim >= 0 && tensors_[i]->shape()[dim] > 1 ? tensors_[i]->strides()[dim] : 0;
    }
    // In the order of the first output's memory.
    for (int at = depth_++; at > whole_rows; --at) {
      if (loops_[at - 1].stride[first_output] <= loops_[at].stride[first_output]) break;
      std::swap(loops_[at - 1], loops_[at]);
    }
  }
  join();
  for (; depth_ < 2; ++depth_) loops_[depth_] = {1, {}};
}

void RowLoops::join() {
  int last = whole_rows;
  for (int level = last + 1; level < depth_; ++level) {
    Loop& inner = loops_[last];
    bool runs_on = true;
    for (int i = 0; i < count_; ++i) {
      runs_on &= loops_[level].stride[i] == inner.stride[i] * inner.size;
    }
    if (runs_on) {
      inner.size *= size(level);
    } else {
      loops_[++last] = loops_[level];
    }
  }
  depth_ = std::min(depth_, last + 1);
}

}  // namespace rt
