#pragma once

#include "cuda/gpu.h"

#define RT_DEVICE __device__ __forceinline__
#define RT_DEVICE_CALL __device__ __attribute__((noinline))

namespace rt::cuda {

inline constexpr int kBlockThreads = 256;

// Room beside dynamic shared memory, for up to 1 KB that a kernel declares and the 1 KB of the
// system.
inline constexpr int kStaticSharedBytes = 2048;
inline int most_dynamic_shared_bytes(const Gpu& gpu) {
  return gpu.block_shared_bytes - kStaticSharedBytes;
}

// Every kernel takes one structure, which stays in the constant bank even if it is indexed.
template <class Arguments>
void launch_kernel(const Gpu& gpu, void (*kernel)(Arguments), dim3 blocks, int threads,
                   const Arguments& arguments, size_t shared_bytes = 0) {
  const OnGpu current(gpu.ordinal);
  cudaLaunchConfig_t configuration{};
  configuration.gridDim = blocks;
  configuration.blockDim = dim3(threads);
  configuration.stream = current.stream();
  configuration.dynamicSmemBytes = shared_bytes;
  cudaError_t status = cudaSuccess;
  // A block must ask for more than 48 KB. Always for the most, so that threads cannot disagree.
  if (shared_bytes + kStaticSharedBytes > 48 << 10) {
    status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  most_dynamic_shared_bytes(gpu));
  }
  if (status == cudaSuccess) status = cudaLaunchKernelEx(&configuration, kernel, arguments);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    unsupported("this GPU cannot run kernels built for ", architectures());
  }
  check(status, "a kernel's launch");
}

// Kernels count in 32 bits, which a GPU does at twice the speed and in half the registers.
inline void require_32_bit_offsets(const Tensor& tensor) {
  require_supported(
      std::max(tensor.numel(), span_of(tensor.shape(), tensor.strides())) <= INT32_MAX,
      "a tensor spans 2^31 elements or more");
}

// Calls `function.operator()<T>()` with the type that stores one of the three dtypes with kernels.
template <class Function>
decltype(auto) with_float_type(DType dtype, const Function& function) {
  if (dtype == DType::Float16) return function.template operator()<Float16>();
  if (dtype == DType::BFloat16) return function.template operator()<BFloat16>();
  require_supported(dtype == DType::Float32, "no CUDA kernel for this dtype");
  return function.template operator()<float>();
}

}  // namespace rt::cuda
