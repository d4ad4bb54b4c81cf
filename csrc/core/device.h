#pragma once

#include <span>
#include <string>

#include "core/allocator.h"
#include "core/dims.h"
#include "core/dlpack.h"
#include "core/dtype.h"

namespace rt {

class Tensor;
class Kernels;  // common/kernels.h
struct OpInfo;  // common/op_info.h

enum class MemoryKind {
  Host,
  Mapped,    // The host can address it, and torch takes it for the host's. Its address tells.
  Discrete,  // Torch knows the device too, and has kernels and an allocator for it.
};

enum class Transfer { ToDevice, ToHost, WithinDevice };

// A device's answer to whether it takes an operation.
struct Support {
  enum Answer { Yes, No, TorchIsFaster } answer = Yes;
  FallbackReason reason = nullptr;  // Null for Yes.
};

// A call's tensors, in order. Empty to ask about the operation whatever its arguments.
using Operands = std::span<const Tensor* const>;

// A place that holds buffers and runs kernels on them. A device outlives all of its buffers.
// core/registry.h finds one by its name or its memory.
class Device {
 public:
  // The name is a kind and an index, such as "toy:0". Only discrete memory has a DLPack device.
  Device(std::string name, MemoryKind memory, std::unique_ptr<MemorySource> source,
         size_t cache_limit, dlpack::Device dlpack = {dlpack::kCpu, 0});
  virtual ~Device() = default;

  const std::string& name() const { return name_; }
  MemoryKind memory() const { return memory_; }
  dlpack::Device dlpack() const { return dlpack_; }
  CachingAllocator& allocator() { return allocator_; }

  // Asked before anything is allocated or launched. A kernel may still throw for a rarer cause.
  virtual Support supports(const OpInfo&, Operands) const = 0;
  virtual const Kernels& kernels() const = 0;

  // Memory for a new tensor that someone else owns and keeps alive; null to use the allocator.
  virtual void* allocate_externally(const Dims& /*shape*/, const Dims& /*strides*/, DType) {
    return nullptr;
  }
  virtual void empty_cache() { allocator_.empty_cache(); }

  // Code outside a device's kernels reaches its memory only through these, which wait for the
  // kernels already launched. The defaults suit memory that the host can address, and kernels that
  // finish before they return.
  virtual void copy_from_host(void* target, const void* source, size_t bytes);
  virtual void copy_to_host(void* target, const void* source, size_t bytes);
  virtual void synchronize() {}

  // Accounts for a copy, which for mapped memory need not have been made.
  virtual void record_transfer(Transfer, int64_t /*bytes*/) {}

  // Between these, the calling thread's tasks are one submission to the device. They nest.
  virtual void begin_launch() {}
  virtual void end_launch() {}

  // How much of a graph's inputs each of the host's threads may fetch ahead into its cache. Zero
  // if that is of no help to this device's kernels.
  virtual int64_t prefetch_bytes() const { return 0; }

 private:
  const std::string name_;
  const MemoryKind memory_;
  const dlpack::Device dlpack_;
  CachingAllocator allocator_;
};

// Makes one launch of all the tasks in its scope: an operation's, or a whole graph's.
class SingleLaunch {
 public:
  explicit SingleLaunch(Device& device) : device_(device) { device.begin_launch(); }
  ~SingleLaunch() { device_.end_launch(); }
  SingleLaunch(const SingleLaunch&) = delete;

 private:
  Device& device_;
};

}  // namespace rt
