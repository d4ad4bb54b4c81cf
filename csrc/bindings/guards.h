#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

void define_guards(nb::module_& module);

}  // namespace rt::bindings
