// Checked use of the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include "cuda/device.h"

namespace rt::cuda {

// Not an Error: torch could do no better with the same call.
inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) [[likely]]
    return;
  const std::string text = message("CUDA error in ", call, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(text);
  throw std::runtime_error(text);
}

#define RT_CUDA_CALL(function, ...) ::rt::cuda::check(function(__VA_ARGS__), #function)

// While it lives, the calling thread's runtime calls go to one GPU.
class OnGpu {
 public:
  explicit OnGpu(int ordinal) : ordinal_(ordinal) {
    RT_CUDA_CALL(cudaGetDevice, &previous_);
    if (previous_ != ordinal) RT_CUDA_CALL(cudaSetDevice, ordinal);
  }
  ~OnGpu() {
    if (previous_ != ordinal_) cudaSetDevice(previous_);  // A failure shows in the next call.
  }
  OnGpu(const OnGpu&) = delete;

  cudaStream_t stream() const { return static_cast<cudaStream_t>(host.current_stream(ordinal_)); }

  // Whether the stream's work is being recorded in a graph. Waiting for it would spoil the graph.
  bool is_capturing() const {
    cudaStreamCaptureStatus status;
    RT_CUDA_CALL(cudaStreamIsCapturing, stream(), &status);
    return status != cudaStreamCaptureStatusNone;
  }

 private:
  const int ordinal_;
  int previous_;
};

// While it lives, the calling thread may allocate, free and wait for a stream or an event, whatever
// any thread is capturing. By default that would spoil the capture.
class OutsideCaptures {
 public:
  OutsideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCaptures(const OutsideCaptures&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace rt::cuda
