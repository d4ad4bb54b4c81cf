// Tells that a dictionary is as it was from one word, so that guards need not read its items.
#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// A word that changes whenever the dictionary's items do, and is valid while that lives.
// Null if this Python has no way to tell.
const void* version_word(PyObject* dict);

}  // namespace rt::bindings
