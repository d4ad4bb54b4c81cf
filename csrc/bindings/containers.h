// Searching a call's arguments, which may be nested in tuples, lists and dicts.
#pragma once

#include "bindings/torch.h"
#include "core/error.h"

namespace rt::bindings {

// The depth of a container's items. Without a limit, a search could overflow the stack.
inline int deeper(int depth) {
  require(depth < 256, "a container holds itself, or is nested more than 256 deep");
  return depth + 1;
}

// Whether `test` is true of anything but a container within `object`, or of `object` itself.
template <class Test>
bool any_leaf(PyObject* object, const Test& test, int depth = 0) {
  const auto search = [&](PyObject* item) { return any_leaf(item, test, deeper(depth)); };
  if (is_sequence(object)) return any_item(object, search);
  if (!PyDict_Check(object)) return test(object);
  PyObject* value;
  for (Py_ssize_t at = 0; PyDict_Next(object, &at, nullptr, &value);) {
    if (search(value)) return true;
  }
  return false;
}

}  // namespace rt::bindings
