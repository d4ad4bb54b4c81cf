#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// Lets these methods and properties of RemoteTensor, its indexing and its commonest operators
// bypass torch's search for a __torch_function__.
void install_shortcuts(nb::iterable names);

// Likewise for a class of wrapped weights: `@`, and these methods and properties, which must make
// no tensor. A subclass does not inherit them.
void install_weight_shortcuts(nb::type_object type, nb::iterable metadata);

// A `tp_getattr`. torch asks for `__torch_function__` by C string, several times a call, and
// ignores any error, even a Ctrl-C. This spares it making a string each time, and runs no Python.
PyObject* get_attribute_by_text(PyObject* self, char* text);

}  // namespace rt::bindings
