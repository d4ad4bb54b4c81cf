#pragma once

#include "core/allocator.h"

namespace rt {

// Owns one allocation. Tensors share it through std::shared_ptr; any thread may drop the last.
class Buffer {
 public:
  Buffer(CachingAllocator& allocator, size_t bytes)
      : allocator_(allocator), block_(allocator.allocate(bytes)), bytes_(bytes) {}
  ~Buffer() { allocator_.free(block_, bytes_); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  std::byte* data() const { return static_cast<std::byte*>(block_.data); }
  size_t bytes() const { return bytes_; }

 private:
  CachingAllocator& allocator_;
  const CachingAllocator::Block block_;
  const size_t bytes_;
};

}  // namespace rt
