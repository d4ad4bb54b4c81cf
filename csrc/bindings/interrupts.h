// Ctrl-C. Python raises KeyboardInterrupt between any two calls, even as `__exit__` begins, so no
// Python code can make sure of its own cleanup. And it raises nothing while native code runs.
#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// Adds the functions that remotetensor/interrupts.py is made of.
void define_interrupts(nb::module_& module);

}  // namespace rt::bindings
