// Operands for kernels, and the comparison of a kernel's output with a reference.
#pragma once

#include <cmath>
#include <vector>

#include "common/kernels.h"
#include "cpu/device.h"
#include "harness.h"

namespace rt::testing {

using enum DType;
inline constexpr DType kFloatDTypes[] = {Float32, Float64, DType::BFloat16, DType::Float16};

enum class Layout {
  Contiguous,
  Transposed,    // the last two dimensions
  Reversed,      // the first dimension is the innermost
  ChannelsLast,  // the second is
  PaddedRows,    // contiguous rows with gaps between them
  Spaced,        // a gap after every element
};
using enum Layout;

// Owns exactly the heap memory that it spans, so that AddressSanitizer sees any overrun.
class HeapTensor : public Tensor {
 public:
  HeapTensor(const Dims& shape, DType dtype, Layout layout = Contiguous);

 private:
  std::shared_ptr<std::byte[]> memory_;
};

// A tensor's elements in row-major order.
using Values = std::vector<double>;
Values values_of(const Tensor& tensor);
void assign(const Tensor& tensor, const Values& values);

void restart_random_numbers();
int64_t random_below(int64_t limit);

// Uniform in [-limit, limit], or [0, limit] if the dtype has no sign. Floats are multiples of
// `step` unless that is 0.
HeapTensor random_tensor(const Dims& shape, DType dtype, Layout layout = Contiguous,
                         double limit = 1, double step = 0);

// What a kernel should write. Besides the rounding to the output's dtype, an element may be off by
// a few epsilons of the arithmetic times its scale: the size of the terms that made it.
struct Expected {
  void add(double value, double scale = 0) {
    values.push_back(value);
    scales.push_back(scale);
  }
  Values values, scales;
};

// Calls `run` on every instruction set with 1, 3 and 16 workers. Each time it must write
// `expected` to `out`, and nothing to the gaps in `out`. A failure names the `inputs`.
void expect_output(const std::string& inputs, const Tensor& out, const Expected& expected,
                   const std::function<void()>& run);

template <class Task>
void expect_output(const std::string& inputs, const Task& task, const Expected& expected) {
  expect_output(inputs, task.out, expected, [&] { launch(task); });
}

// Calls `body` with every instruction set and each number of workers.
void in_every_configuration(const std::function<void()>& body);

std::string describe(const Tensor& tensor);

}  // namespace rt::testing
