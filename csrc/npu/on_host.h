#pragma once

#include <deque>

#include "common/kernels.h"
#include "cpu/device.h"

namespace rt::npu {

// Shows one task's tensors to the CPU's kernels, whose own temporaries then stay out of the arena.
class OnHost {
 public:
  const Tensor& operator()(const Tensor& tensor) {
    require_supported(tensor.dtype() != DType::Float64, "the device has no float64");
    bytes += tensor.distinct_bytes();
    return keep(tensor.seen_by(cpu::device()));
  }
  const Tensor* operator()(const Tensor* tensor) { return tensor ? &(*this)(*tensor) : nullptr; }
  Operand operator()(const Operand& operand) {
    return operand.tensor ? Operand((*this)(*operand.tensor)) : operand;
  }
  template <class T>
  std::vector<T> each(std::span<const T> values) {
    std::vector<T> seen;
    for (const T& value : values) seen.push_back((*this)(value));
    return seen;
  }

  const Tensor& keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

  int64_t bytes = 0;  // Of all the tensors shown.

 private:
  std::deque<Tensor> kept_;
};

}  // namespace rt::npu
