#pragma once

#include <span>

#include "bindings/routes.h"

namespace rt::bindings {

// Adds `torch_function`, the C body of RemoteTensor.__torch_function__, and its hooks.
void define_dispatch(nb::module_& module);

// Makes the tensors in a result of torch's RemoteTensors, except those that were arguments.
void wrap_results(PyObject* result, PyTypeObject* type, PyObject* args, PyObject* kwargs,
                  int depth = 0);

// Torch makes gradients, and the copy that a reshape may need, on the host. If `source` is in
// mapped memory, this gives such a result's copy on its device.
nb::object keep_beside(PyObject* source, nb::object result);

// Whether `tensor[index]` is a view, not a copy.
bool indexes_a_view(PyObject* index);

// What __torch_function__ does with `function(*args)`, if no argument is a foreign subclass.
nb::object dispatch(PyObject* function, std::span<PyObject* const> args);

// Whether a kernel took `function(*args)`, with torch functions disabled. If not, nothing happened.
bool try_kernel(PyObject* function, PyObject* args);

}  // namespace rt::bindings
