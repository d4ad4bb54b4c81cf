// torch's generators. Its API can get and set a state, but another thread could draw in between.
// So a kernel takes the generator's own lock, and works on the state where it lies.
#pragma once

#include <optional>

#include "bindings/torch.h"
#include "common/generator.h"

namespace rt::bindings {

bool is_generator(PyObject* object);

// None stands for the default one. Nothing if it is not a CPU generator of the layout we know.
std::optional<Generator> borrow_generator(PyObject* object);

void define_generators(nb::module_& module);

}  // namespace rt::bindings
