#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// Adds `torch_function`, the C body of RemoteTensor.__torch_function__, and its hooks.
void define_dispatch(nb::module_& module);

// Makes the tensors in a result of torch's RemoteTensors, except those that were arguments.
void adopt_results(PyObject* result, PyTypeObject* type, PyObject* args, PyObject* kwargs);

// Whether `tensor[index]` is a view, not a copy.
bool indexes_a_view(PyObject* index);

// Lets RemoteTensor's metadata and views bypass __torch_function__.
void install_shortcuts(nb::iterable names);

}  // namespace rt::bindings
