// Stands in for NVIDIA's header, so that a host compiler builds csrc/cuda unchanged. For tests
// only. It has just what that code uses.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>

// The language

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one after another.

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};
inline dim3 threadIdx, blockIdx;

void __syncthreads();
void __trap();
uint32_t __shfl_xor_sync(unsigned mask, uint32_t word, unsigned distance);
inline uint32_t __shfl_sync(unsigned mask, uint32_t word, unsigned lane) {
  return __shfl_xor_sync(mask, word, (threadIdx.x ^ lane) % 32);
}

struct alignas(8) uint2 {
  uint32_t x, y;
};
template <class T>
T __ldcs(const T* address) {
  return *address;
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline int __ffs(uint32_t bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

// The runtime

#define CUDART_VERSION 13000

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidResourceHandle,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorStreamCaptureUnsupported,
  cudaErrorStreamCaptureInvalidated,
  cudaErrorLaunchFailure,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode {
  cudaStreamCaptureModeGlobal,
  cudaStreamCaptureModeThreadLocal,
  cudaStreamCaptureModeRelaxed
};
enum { cudaHostAllocDefault, cudaHostAllocPortable, cudaEventDisableTiming, cudaStreamNonBlocking };

using cudaStream_t = struct CUstream*;
using cudaEvent_t = struct CUevent*;
using cudaGraph_t = struct CUgraph*;
using cudaGraphExec_t = struct CUgraph*;

struct cudaDeviceProp {
  size_t totalGlobalMem;
  int multiProcessorCount, maxThreadsPerMultiProcessor;
  size_t sharedMemPerBlockOptin;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaDriverGetVersion(int*);
cudaError_t cudaGetDeviceCount(int*);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int ordinal);
cudaError_t cudaGetDevice(int*);
cudaError_t cudaSetDevice(int);
cudaError_t cudaDeviceSynchronize();

cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventSynchronize(cudaEvent_t);

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*);
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode);
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t*);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t*, cudaGraph_t, unsigned long long);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);

cudaError_t cudaHostAlloc(void**, size_t, unsigned);
cudaError_t cudaFreeHost(void*);
cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaFree(void*);
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t);

namespace rt::emulation {
cudaError_t launch(const cudaLaunchConfig_t&, std::function<void()> thread);

// In shared_memory.cpp.
cudaError_t allow_shared_bytes(const void* kernel, int bytes);
size_t allowed_shared_bytes(const void* kernel);
void enter_thread(size_t shared_bytes);
}  // namespace rt::emulation

template <class Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments), cudaFuncAttribute, int bytes) {
  return rt::emulation::allow_shared_bytes(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* configuration, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof arguments <= 4096 && std::is_trivially_copyable_v<Arguments>);
  const size_t shared_bytes = configuration->dynamicSmemBytes;
  if (shared_bytes > rt::emulation::allowed_shared_bytes(reinterpret_cast<const void*>(kernel))) {
    return cudaErrorInvalidValue;
  }
  return rt::emulation::launch(*configuration, [=] {
    if (shared_bytes > 0) rt::emulation::enter_thread(shared_bytes);
    kernel(arguments);
  });
}
