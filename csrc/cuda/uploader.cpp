#include "cuda/uploader.h"

#include <cstring>

namespace rt::cuda {

void Uploader::upload(const OnGpu& gpu, void* target, const void* source, size_t bytes) {
  require_supported(!gpu.is_capturing(),
                    "host memory cannot be copied while a CUDA graph is captured");
  const OutsideCaptures outside;
  const std::lock_guard lock(mutex_);
  for (size_t done = 0; done < bytes; done += kSlotBytes) {
    Slot& slot = slots_[next_ ^= 1];
    if (!slot.pinned) RT_CUDA_CALL(cudaHostAlloc, &slot.pinned, kSlotBytes, cudaHostAllocDefault);
    if (!slot.emptied)
      RT_CUDA_CALL(cudaEventCreateWithFlags, &slot.emptied, cudaEventDisableTiming);
    RT_CUDA_CALL(cudaEventSynchronize, slot.emptied);

    const size_t size = std::min(kSlotBytes, bytes - done);
    std::memcpy(slot.pinned, static_cast<const std::byte*>(source) + done, size);
    RT_CUDA_CALL(cudaMemcpyAsync, static_cast<std::byte*>(target) + done, slot.pinned, size,
                 cudaMemcpyHostToDevice, gpu.stream());
    RT_CUDA_CALL(cudaEventRecord, slot.emptied, gpu.stream());
  }
}

}  // namespace rt::cuda
