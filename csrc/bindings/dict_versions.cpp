#include "bindings/dict_versions.h"

#include <unordered_map>

namespace rt::bindings {

#if PY_VERSION_HEX < 0x030C0000

const void* version_word(PyObject* dict) {
  return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}

#else  // Watchers have replaced the tag.

namespace {

// The GIL guards it. Its values never move, and it outlasts the interpreter's last dictionary.
auto& versions = *new std::unordered_map<PyObject*, uintptr_t>;

int count_change(PyDict_WatchEvent event, PyObject* dict, PyObject*, PyObject*) {
  if (event == PyDict_EVENT_DEALLOCATED) {
    versions.erase(dict);
  } else if (const auto found = versions.find(dict); found != versions.end()) {
    ++found->second;
  }
  return 0;
}

// Negative if there is none.
int add_watcher() {
  if (Py_Version >> 8 == 0x030D00) return -1;  // 3.13.0 tells it nothing of `object.name = value`.
  const int watcher = PyDict_AddWatcher(count_change);
  if (watcher < 0) PyErr_Clear();  // A process has only a few.
  return watcher;
}

}  // namespace

const void* version_word(PyObject* dict) {
  static const int watcher = add_watcher();
  if (watcher < 0) return nullptr;
  if (PyDict_Watch(watcher, dict) != 0) throw nb::python_error();
  return &versions[dict];
}

#endif

}  // namespace rt::bindings
