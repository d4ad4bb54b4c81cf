#include "bindings/streams.h"

#include <set>

#include "core/registry.h"

namespace rt::bindings {
namespace {

// The GIL guards these, and they are never released.
PyObject* on_new_stream = nullptr;
auto& noticed = *new std::set<std::pair<const Device*, void*>>;

}  // namespace

void notice_streams() {
  for (const Device* device : registered_devices()) {
    if (device->memory() != MemoryKind::Discrete || !on_new_stream) continue;
    void* stream = nullptr;
    if (torch.exchange->current_stream(device->dlpack().type, device->dlpack().id, &stream) != 0) {
      throw nb::python_error();
    }
    if (noticed.contains({device, stream})) continue;
    const nb::object arguments = nb::make_tuple(device->name().c_str());
    if (is_true(call(on_new_stream, arguments.ptr()))) noticed.emplace(device, stream);
  }
}

void define_streams(nb::module_& module) {
  module.def("set_stream_hook", [](nb::callable hook) { on_new_stream = hook.release().ptr(); });
}

}  // namespace rt::bindings
