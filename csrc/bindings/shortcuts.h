#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// Lets these methods and properties of RemoteTensor, its indexing and its commonest operators
// bypass torch's search for a __torch_function__.
void install_shortcuts(nb::iterable names);

}  // namespace rt::bindings
