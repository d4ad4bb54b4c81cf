// A device made of a buffer and the host's kernels, for tests and simulations.
#pragma once

#include <set>

#include "core/device.h"

namespace rt {

// A mapped device that allocates from `memory`, which must outlive it, and that supports only the
// operations with these names.
std::unique_ptr<Device> make_buffer_device(std::string name, std::span<std::byte> memory,
                                           std::set<std::string, std::less<>> operations);

}  // namespace rt
