// What is done for quantized and offloaded weights without entering Python. All else is in
// remotetensor/weights, whose attributes this reads.
#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// False once a wrapped weight's values have left for another format or device.
bool is_current(PyObject* weight);

void define_weights(nb::module_& module);

}  // namespace rt::bindings
