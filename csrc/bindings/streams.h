#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// Tells Python of each stream of a discrete device on which RemoteTensors are used, so that freed
// buffers wait for it. Call it before an operation, with the GIL.
void notice_streams();

void define_streams(nb::module_& module);

}  // namespace rt::bindings
