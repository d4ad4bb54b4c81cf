// NVIDIA GPUs. Nothing touches the driver until one of these functions is called.
#pragma once

#include <string>

#include "core/device.h"
#include "core/dims.h"
#include "core/dtype.h"

namespace rt::cuda {

// What the program around the backend decides. By default, work goes to the default stream and new
// tensors come from `cudaMalloc`.
struct Host {
  void* (*current_stream)(int ordinal) = [](int) -> void* { return nullptr; };
  // As Device::allocate_externally.
  void* (*allocate)(int ordinal, const Dims& shape, const Dims& strides, DType dtype) =
      [](int, const Dims&, const Dims&, DType) -> void* { return nullptr; };
};
inline Host host;

// With more rows, a matmul is no longer bound by reading its weight, and cuBLAS's tensor cores win.
inline constexpr int kMostMatmulRows = 4;

// With more, dequantizing and cuBLAS win. Derived, not measured: picoseconds for each block of 512
// int4 weights, at an H100's 3.35 TB/s from memory, about 5.5 from L2, and 33 T float32 FMA/s.
//
//              Ours, for each 16 rows,     Dequantizing, which moves   cuBLAS
//              if the input misses L1      the block and the floats
//   Halves     1,344 bytes of L2: 245      1,344 bytes: 400            1,024 bytes: 305
//   float32    2,368 bytes of L2: 430      2,368 bytes: 705            15.5 a row, at least 610
//
// So three groups of 16 rows about break even, or four in float32.
constexpr int most_quantized_rows(DType dtype) { return is_half(dtype) ? 48 : 64; }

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
