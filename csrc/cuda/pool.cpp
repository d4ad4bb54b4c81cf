#include "cuda/pool.h"

namespace rt::cuda {

namespace {

cudaMemPool_t create_pool(int ordinal) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = ordinal;
  cudaMemPool_t pool;
  RT_CUDA_CALL(cudaMemPoolCreate, &pool, &properties);

  // Torch copies between peers with a kernel on the source's GPU. The access that it enables for
  // that does not extend to pools.
  for (int peer = 0, count = availability().devices; peer < count; ++peer) {
    int reaches = 0;
    if (peer != ordinal) RT_CUDA_CALL(cudaDeviceCanAccessPeer, &reaches, peer, ordinal);
    if (!reaches) continue;
    cudaMemAccessDesc access{properties.location, cudaMemAccessFlagsProtReadWrite};
    access.location.id = peer;
    RT_CUDA_CALL(cudaMemPoolSetAccess, pool, &access, 1);
  }
  return pool;
}

}  // namespace

void* Pool::acquire(size_t bytes) {
  const OnGpu gpu(ordinal_);
  // The graph would own the buffer, and could not be replayed until it was freed.
  require_supported(!gpu.is_capturing(),
                    "a buffer cannot be allocated while a CUDA graph is captured");
  if (!pool_) pool_ = create_pool(ordinal_);
  void* data = nullptr;
  cudaError_t status = cudaMallocFromPoolAsync(&data, bytes, pool_, gpu.stream());
  if (status == cudaErrorMemoryAllocation) {
    reclaim();
    status = cudaMallocFromPoolAsync(&data, bytes, pool_, gpu.stream());
  }
  if (status == cudaErrorMemoryAllocation) return nullptr;
  check(status, "cudaMallocFromPoolAsync");
  return data;
}

void Pool::release(void* data, size_t bytes) {
  waiting_.push_back(data);
  waiting_bytes_ += bytes;
  try {
    if (waiting_bytes_ > kMostWaitingBytes) reclaim();
  } catch (const std::exception&) {
    // Destructors get here, also at exit, in a forked child and after a kernel's fault. The buffers
    // go on waiting, and the next call on the GPU reports what is wrong with it.
  }
}

void Pool::reclaim() {
  if (!pool_) return;
  const OnGpu gpu(ordinal_);
  if (gpu.is_capturing()) return;
  RT_CUDA_CALL(cudaDeviceSynchronize);
  for (; !waiting_.empty(); waiting_.pop_back()) {
    RT_CUDA_CALL(cudaFreeAsync, waiting_.back(), gpu.stream());
  }
  waiting_bytes_ = 0;
  RT_CUDA_CALL(cudaStreamSynchronize, gpu.stream());
  RT_CUDA_CALL(cudaMemPoolTrimTo, pool_, 0);
}

}  // namespace rt::cuda
