#pragma once

#include <string>

#include "core/allocator.h"

namespace rt {

class Kernels;  // common/kernels.h

// A place that holds buffers and runs kernels on them. A device outlives all of its buffers.
class Device {
 public:
  Device(std::string name, std::unique_ptr<MemorySource> source, size_t cache_limit)
      : name_(name), allocator_(std::move(name), std::move(source), cache_limit) {}
  virtual ~Device() = default;

  const std::string& name() const { return name_; }
  CachingAllocator& allocator() { return allocator_; }

  virtual const Kernels& kernels() const = 0;

  // Code outside a device's kernels reaches its memory only through these, which wait for the
  // kernels already launched.
  virtual void copy_from_host(void* target, const void* source, size_t bytes) = 0;
  virtual void copy_to_host(void* target, const void* source, size_t bytes) = 0;
  virtual void synchronize() = 0;

 private:
  const std::string name_;
  CachingAllocator allocator_;
};

}  // namespace rt
