#include "core/mapped_memory.h"

#include <map>

namespace rt {
namespace {

struct Block {
  size_t bytes;
  Device* device;
};

struct Blocks {
  std::mutex mutex;
  std::map<uintptr_t, Block, std::greater<>> by_address;
};

Blocks& blocks() {
  static Blocks* const instance = new Blocks;  // Buffers are still freed while the process exits.
  return *instance;
}

}  // namespace

void* MappedMemory::acquire(size_t bytes) {
  void* const data = source_->acquire(bytes);
  if (!data) return nullptr;
  const std::lock_guard lock(mutex());
  blocks().by_address[reinterpret_cast<uintptr_t>(data)] = {bytes, &device_};
  in_use_.store(true, std::memory_order_relaxed);
  return data;
}

void MappedMemory::release(void* data, size_t bytes) {
  {
    const std::lock_guard lock(mutex());
    blocks().by_address.erase(reinterpret_cast<uintptr_t>(data));
    in_use_.store(!blocks().by_address.empty(), std::memory_order_relaxed);
  }
  source_->release(data, bytes);
}

Device* MappedMemory::device_at(const void* address) {
  const std::lock_guard lock(mutex());
  const uintptr_t place = reinterpret_cast<uintptr_t>(address);
  const auto below = blocks().by_address.lower_bound(place);
  const bool within =
      below != blocks().by_address.end() && place - below->first < below->second.bytes;
  return within ? below->second.device : nullptr;
}

std::mutex& MappedMemory::mutex() { return blocks().mutex; }

}  // namespace rt
