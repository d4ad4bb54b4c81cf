#include "common/buffer_device.h"

#include "common/op_info.h"
#include "core/registry.h"

namespace rt {
namespace {

// Gives the first gap that fits. Its allocator rounds sizes to the alignment, and holds a lock.
class FirstFit final : public MemorySource {
 public:
  explicit FirstFit(std::span<std::byte> memory) {
    const size_t misalignment = -reinterpret_cast<uintptr_t>(memory.data()) % 64;
    memory_ = memory.subspan(std::min(misalignment, memory.size()));
  }

  void* acquire(size_t bytes) override {
    size_t start = 0;
    for (const auto& [taken, end] : taken_) {
      if (taken - start >= bytes) break;
      start = end;
    }
    if (memory_.size() - start < bytes) return nullptr;
    taken_.emplace(start, start + bytes);
    return memory_.data() + start;
  }

  void release(void* data, size_t bytes) override {
    const size_t start = static_cast<std::byte*>(data) - memory_.data();
    taken_.erase({start, start + bytes});
  }

  size_t capacity() const override { return memory_.size(); }

 private:
  std::span<std::byte> memory_;
  std::set<std::pair<size_t, size_t>> taken_;
};

class BufferDevice final : public Device {
 public:
  BufferDevice(std::string name, std::span<std::byte> memory,
               std::set<std::string, std::less<>> operations)
      : Device(std::move(name), MemoryKind::Mapped, std::make_unique<FirstFit>(memory), 0),
        operations_(std::move(operations)) {}

  Support supports(const OpInfo& op, Operands) const override {
    if (operations_.contains(op.name)) return {};
    return {Support::No, "the device has no kernel for this operation"};
  }

  const Kernels& kernels() const override { return host_device().kernels(); }

 private:
  const std::set<std::string, std::less<>> operations_;
};

}  // namespace

std::unique_ptr<Device> make_buffer_device(std::string name, std::span<std::byte> memory,
                                           std::set<std::string, std::less<>> operations) {
  return std::make_unique<BufferDevice>(std::move(name), memory, std::move(operations));
}

}  // namespace rt
