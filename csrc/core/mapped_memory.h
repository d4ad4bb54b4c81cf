// Mapped memory looks like the host's, so every block of it is noted with its device.
#pragma once

#include <atomic>

#include "core/device.h"

namespace rt {

// Device puts one around the source of its mapped memory.
class MappedMemory final : public MemorySource {
 public:
  MappedMemory(Device& device, std::unique_ptr<MemorySource> source)
      : device_(device), source_(std::move(source)) {}

  void* acquire(size_t bytes) override;
  void release(void* data, size_t bytes) override;
  size_t capacity() const override { return source_->capacity(); }

  // On any device. While none is, no address needs looking up.
  static bool in_use() { return in_use_.load(std::memory_order_relaxed); }
  // Null for an address in no mapped block.
  static Device* device_at(const void* address);

  static std::mutex& mutex();  // Held across fork().

 private:
  static inline std::atomic<bool> in_use_ = false;
  Device& device_;
  const std::unique_ptr<MemorySource> source_;
};

}  // namespace rt
