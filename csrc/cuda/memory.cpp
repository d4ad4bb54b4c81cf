#include "cuda/memory.h"

namespace rt::cuda {

void* GpuMemory::acquire(size_t bytes) {
  const OnGpu gpu(ordinal_);
  // Nothing would keep the buffer alive for the graph's replays.
  require_supported(!gpu.is_capturing(),
                    "a buffer cannot be allocated while a CUDA graph is captured");
  const OutsideCaptures outside;
  void* data = nullptr;
  cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    reclaim();
    status = cudaMalloc(&data, bytes);
  }
  if (status == cudaErrorMemoryAllocation) return nullptr;
  check(status, "cudaMalloc");
  return data;
}

void GpuMemory::release(void* data, size_t bytes) {
  waiting_.push_back(data);
  waiting_bytes_ += bytes;
  try {
    if (waiting_bytes_ > kMostWaitingBytes) reclaim();
  } catch (const std::exception&) {
    // Destructors get here, also at exit, in a forked child and after a kernel's fault. The buffers
    // go on waiting, and the next call on the GPU reports what is wrong with it.
  }
}

void GpuMemory::reclaim() {
  if (waiting_.empty()) return;
  const OnGpu gpu(ordinal_);
  if (gpu.is_capturing()) return;
  const OutsideCaptures outside;
  for (; !waiting_.empty(); waiting_.pop_back()) RT_CUDA_CALL(cudaFree, waiting_.back());
  waiting_bytes_ = 0;
}

}  // namespace rt::cuda
