// NVIDIA GPUs. Nothing touches the driver until one of these functions is called.
#pragma once

#include <string>

#include "core/device.h"
#include "core/dims.h"
#include "core/dtype.h"

namespace rt::cuda {

// What the program around the backend decides. By default, work goes to the default stream and new
// tensors come from our pool.
struct Host {
  void* (*current_stream)(int ordinal) = [](int) -> void* { return nullptr; };
  // As Device::allocate_externally.
  void* (*allocate)(int ordinal, const Dims& shape, const Dims& strides, DType dtype) =
      [](int, const Dims&, const Dims&, DType) -> void* { return nullptr; };
};
inline Host host;

// With more rows than these, a matmul is no longer bound by reading its weight, and cuBLAS's
// tensor cores win: for a quantized weight, even after dequantizing it.
inline constexpr int kMostMatmulRows = 4, kMostQuantizedRows = 16;

// The architectures that this build has code for; empty if it was built without CUDA.
std::string architectures();

struct Availability {
  int devices;
  std::string reason;  // Why there are none.
};
Availability availability();

// As Device::supports. It needs no GPU, nor a build with CUDA.
Support supports(const OpInfo& op, Operands operands);

// A GPU by the runtime's number for it. The first call for each registers it.
Device& device(int ordinal);

}  // namespace rt::cuda
