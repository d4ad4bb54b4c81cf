#pragma once

#include "core/allocator.h"

namespace rt::cpu {

class HostMemory final : public MemorySource {
 public:
  void* acquire(size_t bytes) override;
  void release(void* data, size_t bytes) override;
  size_t capacity() const override;
};

// Returns the C heap's free pages to the system: torch's freed tensors stay there otherwise.
void trim_heap();

}  // namespace rt::cpu
