// An NPU's memory: pages of the host's that only it allocates from, up to a fixed capacity. As on
// real NPUs the pages are mapped into the host, and translated, so they do not fragment.
#pragma once

#include <atomic>
#include <unordered_map>

#include "core/allocator.h"

namespace rt::npu {

// Used only under its device's allocator's lock.
class Arena final : public MemorySource {
 public:
  void* acquire(size_t bytes) override;
  void release(void* data, size_t bytes) override;
  size_t capacity() const override;

  // Of all arenas.
  static int64_t bytes_in_use() { return all_used_.load(std::memory_order_relaxed); }
  static void release_cached_pages();

 private:
  static inline std::atomic<int64_t> all_used_ = 0;
  std::unordered_map<void*, size_t> rounded_up_;  // The blocks larger than was asked for.
  size_t used_ = 0;
};

}  // namespace rt::npu
