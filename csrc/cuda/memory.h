#pragma once

#include <vector>

#include "cuda/runtime.h"

namespace rt::cuda {

// A GPU's memory, for a program that lends no allocator of its own. Python lends torch's. The
// allocator's mutex guards it.
//
// Nobody tells us which streams have used a buffer, so none is reused. `cudaFree` waits for them
// all and, unlike `cudaDeviceSynchronize`, spoils no capture. Released buffers share one such wait.
class GpuMemory final : public MemorySource {
 public:
  static constexpr size_t kMostWaitingBytes = 256 << 20;

  GpuMemory(int ordinal, size_t capacity) : ordinal_(ordinal), capacity_(capacity) {}

  void* acquire(size_t bytes) override;
  void release(void* data, size_t bytes) override;
  size_t capacity() const override { return capacity_; }

  // Gives the waiting buffers back to the driver, unless the current stream is being captured.
  void reclaim();

 private:
  const int ordinal_;
  const size_t capacity_;
  std::vector<void*> waiting_;
  size_t waiting_bytes_ = 0;
};

}  // namespace rt::cuda
