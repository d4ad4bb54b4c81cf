#include "bindings/generators.h"

#include <cstring>

namespace rt::bindings {
namespace {

// How torch's CPUGeneratorImpl begins.
struct Implementation {
  const void* virtual_table;
  uint64_t references;
  std::mutex mutex;
  int8_t device_type, device_index;
  uint64_t dispatch_keys;
  const void* python_object;
  uint64_t seed;
  Twister twister;
};

// Never released, and null until `connect_to_generators` has recognized the layout.
PyObject *default_generator = nullptr, *address_name = nullptr;
const void* cpu_virtual_table = nullptr;

Implementation* implementation_of(PyObject* generator) {
  void* const address = PyLong_AsVoidPtr(checked(PyObject_GetAttr(generator, address_name)).ptr());
  if (!address) throw nb::python_error();
  return static_cast<Implementation*>(address);
}

// `sample` is a CPU generator that no one else holds, just seeded with `seed`.
void connect_to_generators(nb::handle sample, uint32_t seed, nb::handle usual, nb::str address) {
  address_name = address.release().ptr();
  const Implementation& found = *implementation_of(sample.ptr());
  static const std::mutex unlocked;
  if (std::memcmp(&found.mutex, &unlocked, sizeof unlocked) != 0 || found.device_type != 0 ||
      found.device_index != -1 || found.seed != seed || found.twister.left != 1 ||
      found.twister.words[0] != seed) {
    return;
  }
  cpu_virtual_table = found.virtual_table;
  default_generator = usual.inc_ref().ptr();
}

}  // namespace

bool is_generator(PyObject* object) {
  return default_generator && Py_TYPE(object) == Py_TYPE(default_generator);
}

std::optional<Generator> borrow_generator(PyObject* object) {
  if (!default_generator) return std::nullopt;
  Implementation& found = *implementation_of(object == Py_None ? default_generator : object);
  if (found.virtual_table != cpu_virtual_table) return std::nullopt;
  return Generator{&found.mutex, &found.twister};
}

void define_generators(nb::module_& module) {
  module.def("connect_to_generators", connect_to_generators);
}

}  // namespace rt::bindings
