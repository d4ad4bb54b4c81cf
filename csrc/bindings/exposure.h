// Sees a RemoteTensor hand out its memory in a way that leaves its version counter behind, so that
// a frozen copy of it need not be compared in every call: remotetensor/graph/frontends/exposure.py.
#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// Call it when a RemoteTensor's attribute is looked up. It runs no Python, which a tracer would
// take for the traced code's.
void notice_attribute(PyObject* tensor, PyObject* name);
// And when torch has run one of its own functions, since `Tensor.numpy(x)` looks nothing up on `x`.
void notice_call(PyObject* function, PyObject* args);

void define_exposure(nb::module_& module);

}  // namespace rt::bindings
