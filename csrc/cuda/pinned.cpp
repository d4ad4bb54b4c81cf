#include "cuda/pinned.h"

#include "cuda/runtime.h"

namespace rt::cuda {
namespace {

class PinnedMemory final : public MemorySource {
 public:
  void* acquire(size_t bytes) override {
    const OutsideCaptures outside;
    void* data = nullptr;
    const cudaError_t status = cudaHostAlloc(&data, bytes, cudaHostAllocPortable);
    if (status == cudaErrorMemoryAllocation) return nullptr;
    check(status, "cudaHostAlloc");
    return data;
  }

  void release(void* data, size_t) override {
    const OutsideCaptures outside;
    cudaFreeHost(data);  // It fails at exit and in a forked child, where nothing is lost by that.
  }

  size_t capacity() const override { return SIZE_MAX; }
};

}  // namespace

std::shared_ptr<Buffer> pinned_buffer(int ordinal, size_t bytes) {
  static auto& allocator = *new CachingAllocator("pinned", std::make_unique<PinnedMemory>(), 0);
  const OnGpu gpu(ordinal);
  return std::make_shared<Buffer>(allocator, bytes);
}

}  // namespace rt::cuda
