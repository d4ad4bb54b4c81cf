// For tests where there is no GPU: a discrete device that answers `supports` as a driver's devices
// do, and computes with the host's kernels. While it is in use, it holds all of torch's CPU
// tensors.
#pragma once

#include "bindings/torch.h"
#include "core/device.h"

namespace rt::bindings {

// Null unless it is in use. It is in no registry, since nothing could then take it out.
inline Device* stand_in = nullptr;

void define_stand_in(nb::module_& module);

}  // namespace rt::bindings
