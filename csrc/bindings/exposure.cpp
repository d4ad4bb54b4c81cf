#include "bindings/exposure.h"

#include <map>
#include <string_view>

#include "bindings/exchange.h"

namespace rt::bindings {
namespace {

struct Watch;
using Watches = std::multimap<uintptr_t, Watch*>;  // By their first address.

// The GIL guards these, and they are never released.
Watches& watches = *new Watches;
PyObject* exposing = nullptr;  // A set of attributes' names, and of their functions.
uint64_t all_exposures = 0;

// A storage's bytes. Two watches are of the same bytes, or apart.
struct Watch {
  Watch(uintptr_t address, size_t size)
      : end(address + size), entry(watches.emplace(address, this)) {}
  Watch(const Watch&) = delete;
  ~Watch() { watches.erase(entry); }

  uintptr_t end;
  Watches::iterator entry;
  uint64_t exposures = 0;
};

void expose(PyObject* tensor) {
  dlpack::Tensor exported;
  if (!export_from_torch(tensor, exported, false)) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(exported.data) + exported.byte_offset;
  for (auto at = watches.upper_bound(address); at != watches.begin();) {
    Watch& watch = *(--at)->second;
    if (address >= watch.end) return;
    ++watch.exposures, ++all_exposures;
  }
}

bool exposes(PyObject* key) {
  return !watches.empty() && exposing && PySet_Contains(exposing, key) == 1;
}

size_t digest(uintptr_t address, size_t size) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(address), size});
}

}  // namespace

void notice_attribute(PyObject* tensor, PyObject* name) {
  // Our own code reads addresses with torch functions disabled.
  if (PyUnicode_CheckExact(name) && exposes(name) && ask(torch.torch_function_enabled))
    expose(tensor);
}

void notice_call(PyObject* function, PyObject* args) {
  if (PyTuple_GET_SIZE(args) == 0 || Py_TYPE(PyTuple_GET_ITEM(args, 0)) != torch.remote_type)
    return;
  if (exposes(function)) expose(PyTuple_GET_ITEM(args, 0));
}

void define_exposure(nb::module_& module) {
  nb::class_<Watch>(module, "Watch")
      .def(nb::init<uintptr_t, size_t>())
      .def_ro("exposures", &Watch::exposures);
  module.def("exposures", [] { return all_exposures; });
  module.def("set_exposing_names", [](nb::set given) { exposing = given.release().ptr(); });
  module.def("digest", digest, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace rt::bindings
