// Shows kernels in torch.profiler, as `remotetensor::linear` and so on. It would see nothing of
// them otherwise, since they never pass through torch's dispatcher.
#pragma once

#include <string>

#include "bindings/torch.h"

namespace rt::bindings {

// Whether one is recording on any thread.
inline bool torch_is_profiling() {
  return PyDict_GetItemWithError(torch.profiler_state, torch.profiler_flag_name) == Py_True;
}

// An event that lasts as long as this object, which needs no GIL.
class TorchEvent {
 public:
  explicit TorchEvent(std::string_view name);
  ~TorchEvent();
  TorchEvent(const TorchEvent&) = delete;

 private:
  const std::string name_;
  void* handle_ = nullptr;
};

// The same with the GIL, and with the tensors among some objects for `record_shapes`.
class TorchEventWithInputs {
 public:
  TorchEventWithInputs(std::string_view name, std::span<PyObject* const> objects);
  ~TorchEventWithInputs();
  TorchEventWithInputs(const TorchEventWithInputs&) = delete;

 private:
  nb::object exit_;
};

}  // namespace rt::bindings
