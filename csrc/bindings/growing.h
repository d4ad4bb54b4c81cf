// Tensors that lie in a reserve, as Python has them: remotetensor/core/growing.py.
#pragma once

#include "bindings/exchange.h"

namespace rt::bindings {

extern PyTypeObject* growing_type;

inline bool is_growing(PyObject* object) { return Py_TYPE(object) == growing_type; }

// A GrowingTensor, or nothing if the tensor lies in no reserve.
nb::object as_growing(const Tensor& tensor);

// Its rows where they lie. It keeps their memory alive, even if another thread settles the object.
Tensor rows_of(PyObject* growing);

// Makes it an ordinary RemoteTensor.
void settle(PyObject* growing);

void define_growing(nb::module_& module);

}  // namespace rt::bindings
