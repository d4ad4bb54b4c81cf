#include "core/device.h"

#include <cstring>

#include "core/mapped_memory.h"

namespace rt {

Device::Device(std::string name, MemoryKind memory, std::unique_ptr<MemorySource> source,
               size_t cache_limit, dlpack::Device dlpack)
    : name_(name),
      memory_(memory),
      dlpack_(dlpack),
      allocator_(std::move(name),
                 memory == MemoryKind::Mapped
                     ? std::make_unique<MappedMemory>(*this, std::move(source))
                     : std::move(source),
                 cache_limit) {}

void Device::copy_from_host(void* target, const void* source, size_t bytes) {
  std::memcpy(target, source, bytes);
  record_transfer(Transfer::ToDevice, bytes);
}

void Device::copy_to_host(void* target, const void* source, size_t bytes) {
  std::memcpy(target, source, bytes);
  record_transfer(Transfer::ToHost, bytes);
}

}  // namespace rt
