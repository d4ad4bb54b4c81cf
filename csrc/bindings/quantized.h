#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

void define_quantized(nb::module_& module);

}  // namespace rt::bindings
