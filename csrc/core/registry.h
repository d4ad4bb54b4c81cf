// The devices in use. Nothing leaves the registry, and a lookup takes no lock.
#pragma once

#include <string_view>

#include "core/device.h"

namespace rt {

// A kind of discrete device. Its devices are made when they are first wanted, because starting a
// driver takes time and spoils a fork.
struct Driver {
  std::string_view kind;
  int32_t dlpack_type;
  Device* (*open)(int index);                    // Registered; null if it cannot be used.
  Support (*supports)(const OpInfo&, Operands);  // As its devices would answer.
};

// It is never destroyed, and its allocator is kept consistent across fork(). The name must be new.
Device& register_device(std::unique_ptr<Device> device);
void register_driver(const Driver& driver);

std::span<Device* const> registered_devices();
std::span<const Driver> registered_drivers();

// The device that was registered with the host's memory. There must be one.
Device& host_device();

// "toy" for "toy:0".
inline std::string_view kind_of(std::string_view name) { return name.substr(0, name.find(':')); }

// Null if there is none. The name is in full.
Device* registered_device(std::string_view name);

// As that, but a driver may open the device.
Device* find_device(std::string_view name);
Device* find_discrete_device(dlpack::Device dlpack);

// The device whose mapped memory this is, or null.
Device* mapped_device_at(const void* address);

}  // namespace rt
