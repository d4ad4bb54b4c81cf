// The same work on the CPU and on a GPU, whose results must agree.
#pragma once

#include "cuda/device.h"
#include "ops/invoke.h"
#include "tensors.h"

namespace rt::testing {

inline constexpr DType kGpuFloats[] = {Float32, DType::BFloat16, DType::Float16};

// Copies with the same strides. The GPU's starts `shift` elements past an aligned address.
Tensor to_gpu(const Tensor& host, int shift = 0, int ordinal = 0);
Tensor to_host(const Tensor& gpu);

// Multiples of 1/16, whose sums are exact in any order.
inline HeapTensor sixteenths(const Dims& shape, DType dtype, Layout layout = Contiguous) {
  return random_tensor(shape, dtype, layout, 4, 1.0 / 16);
}

// Ordinary numbers first, and then a random choice of the awkward ones.
HeapTensor awkward(const Dims& shape, DType dtype);

// With kExact, the values must be equal. Otherwise they may differ by one rounding to their dtype,
// and by a few epsilons of float32 times the value's size plus `scale`, the size of its terms.
inline constexpr double kExact = -1;
void expect_same(const std::string& what, const Tensor& cpu, const Tensor& gpu, double scale);

// Runs an operation of the op table on both devices.
void expect_same(std::string_view name, const std::vector<ops::Value>& arguments, double scale,
                 const std::vector<ops::Keyword>& keywords = {}, int shift = 0);

}  // namespace rt::testing
