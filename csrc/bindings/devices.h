#pragma once

#include "bindings/torch.h"
#include "core/registry.h"

namespace rt::bindings {

// Null if there is none. The name is in full, with its index.
Device* find_named(std::string_view name);

// Likewise, but it throws InvalidArgument.
Device& device_named(std::string_view name);

// Each registers a kind of device and adds the functions that only it has. No other file of the
// bindings knows one kind from another.
void define_cpu(nb::module_& module);
void define_cuda(nb::module_& module);
void define_npu(nb::module_& module);

// Adds the functions on any device and its memory. Call it after the others.
void define_devices(nb::module_& module);

}  // namespace rt::bindings
