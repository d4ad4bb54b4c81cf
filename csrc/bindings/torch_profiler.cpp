#include "bindings/torch_profiler.h"

#include "bindings/exchange.h"

namespace rt::bindings {
namespace {

std::string qualified(std::string_view name) { return std::string("remotetensor::").append(name); }

}  // namespace

TorchEvent::TorchEvent(std::string_view name) : name_(qualified(name)) {
  if (torch.start_event && torch.start_event(name_.c_str(), nullptr, nullptr, 0, &handle_) != 0)
    handle_ = nullptr;
}

TorchEvent::~TorchEvent() {
  if (handle_) torch.end_event(handle_);
}

TorchEventWithInputs::TorchEventWithInputs(std::string_view name,
                                           std::span<PyObject* const> objects) {
  nb::list inputs;
  for (PyObject* object : objects) {
    if (object && is_tensor(object)) inputs.append(nb::handle(object));
  }
  const nb::object event = nb::handle(torch.profiler_event)(qualified(name).c_str(), inputs);
  exit_ = event.attr("__exit__");
  event.attr("__enter__")();
}

TorchEventWithInputs::~TorchEventWithInputs() {
  PyObject* const no_error[] = {Py_None, Py_None, Py_None};
  // It fails only if the profiler has started or stopped since.
  if (!nb::steal(PyObject_Vectorcall(exit_.ptr(), no_error, 3, nullptr))) PyErr_Clear();
}

}  // namespace rt::bindings
