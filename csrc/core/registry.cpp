#include "core/registry.h"

#include <pthread.h>

#include <charconv>

#include "core/mapped_memory.h"

namespace rt {
namespace {

// Readers need no lock, since an item is in place before it is counted.
template <class T, size_t Capacity>
class AppendOnly {
 public:
  std::span<const T> items() const { return {items_, count_.load(std::memory_order_acquire)}; }

  void append(const T& item) {
    require_supported(count_ < Capacity, "too many devices are registered");
    items_[count_] = item;
    ++count_;
  }

 private:
  T items_[Capacity] = {};
  std::atomic<size_t> count_ = 0;
};

constinit std::mutex writing;
constinit AppendOnly<Device*, 256> devices;
constinit AppendOnly<Driver, 8> drivers;
constinit std::atomic<Device*> host = nullptr;

void lock_all() {
  writing.lock();
  for (Device* device : devices.items()) device->allocator().mutex().lock();
  MappedMemory::mutex().lock();
}

void unlock_all() {
  MappedMemory::mutex().unlock();
  for (Device* device : devices.items()) device->allocator().mutex().unlock();
  writing.unlock();
}

}  // namespace

Device& register_device(std::unique_ptr<Device> device) {
  [[maybe_unused]] static const int once = pthread_atfork(lock_all, unlock_all, unlock_all);
  const std::lock_guard lock(writing);
  if (registered_device(device->name())) fail("there is already a device named ", device->name());
  devices.append(device.get());
  if (device->memory() == MemoryKind::Host) host = device.get();
  return *device.release();
}

void register_driver(const Driver& driver) {
  const std::lock_guard lock(writing);
  drivers.append(driver);
}

std::span<Device* const> registered_devices() { return devices.items(); }
std::span<const Driver> registered_drivers() { return drivers.items(); }

Device& host_device() { return *host.load(std::memory_order_acquire); }

Device* registered_device(std::string_view name) {
  for (Device* device : devices.items()) {
    if (device->name() == name) return device;
  }
  return nullptr;
}

Device* find_device(std::string_view name) {
  if (Device* device = registered_device(name)) return device;
  for (const Driver& driver : drivers.items()) {
    if (driver.kind != kind_of(name) || driver.kind == name) continue;
    int index = -1;
    std::from_chars(name.data() + driver.kind.size() + 1, name.data() + name.size(), index);
    if (index >= 0) driver.open(index);
  }
  return registered_device(name);
}

Device* find_discrete_device(dlpack::Device dlpack) {
  for (Device* device : devices.items()) {
    if (device->memory() == MemoryKind::Discrete && device->dlpack() == dlpack) return device;
  }
  for (const Driver& driver : drivers.items()) {
    if (driver.dlpack_type == dlpack.type) return driver.open(dlpack.id);
  }
  return nullptr;
}

Device* mapped_device_at(const void* address) {
  return MappedMemory::in_use() ? MappedMemory::device_at(address) : nullptr;
}

}  // namespace rt
