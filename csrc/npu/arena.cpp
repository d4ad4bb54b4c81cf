#include "npu/arena.h"

#include "cpu/host_memory.h"
#include "npu/settings.h"

namespace rt::npu {
namespace {

// Freed pages are kept a while, because a page fault would cost more than most kernels.
CachingAllocator& pages() {
  // Buffers are still freed while the process exits.
  static auto* const instance = new CachingAllocator(
      "the host, which holds the NPU's memory", std::make_unique<cpu::HostMemory>(), 256 << 20);
  return *instance;
}

}  // namespace

void* Arena::acquire(size_t bytes) {
  if (used_ + bytes > capacity()) return nullptr;
  const CachingAllocator::Block block = pages().allocate(bytes);
  if (block.bytes != bytes) rounded_up_[block.data] = block.bytes;
  used_ += bytes;
  all_used_ += bytes;
  return block.data;
}

void Arena::release(void* data, size_t bytes) {
  const auto rounded = rounded_up_.extract(data);
  pages().free({data, rounded ? rounded.mapped() : bytes}, bytes);
  used_ -= bytes;
  all_used_ -= bytes;
}

size_t Arena::capacity() const { return settings().capacity; }

void Arena::release_cached_pages() { pages().empty_cache(); }

}  // namespace rt::npu
