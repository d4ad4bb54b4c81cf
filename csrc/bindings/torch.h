// What we hold of torch. The module does not link it: remotetensor/_torch/native.py hands over
// these objects at import.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <span>

#include "core/dlpack.h"
#include "core/dtype.h"

namespace nb = nanobind;

namespace rt::bindings {

// References are never released, so they stay valid while the interpreter shuts down.
struct Torch {
  const dlpack::ExchangeApi* exchange;
  PyTypeObject *tensor_type, *parameter_type, *remote_type, *device_type;
  PyObject* dtypes[kDTypeCount];
  PyObject* memory_formats[4];  // In the order of ops::MemoryFormat.
  PyObject *cpu_device, *default_dtype, *empty_strided, *out_of_memory_error;

  bool (*grad_enabled)();
  // The calling thread's included and excluded dispatch keys; null if torch does not export them.
  std::function<const void*()> find_thread_dispatch_keys;

  // Functions of no arguments.
  PyObject *torch_function_enabled, *function_mode_enabled, *disable_torch_function,
      *inference_mode_enabled;
  PyObject *autocast_enabled, *functorch_active, *jit_tracing, *dispatch_mode_count,
      *pre_dispatch_active, *forward_ad_is_ignored;
  PyObject *forward_ad_state, *forward_ad_level_name;

  // torch.profiler's: the flag that says one is on, a context manager for an event, and the same
  // from C, which are null if torch lacks them.
  PyObject *profiler_state, *profiler_flag_name, *profiler_event;
  int32_t (*start_event)(const char* name, void* keywords, const void* inputs, uint64_t count,
                         void** event);
  int32_t (*end_event)(void* event);

  // Functions of a tensor.
  PyObject *requires_grad, *is_neg, *is_inference, *increment_versions;
};

extern Torch torch;

void connect_to_torch(nb::handle interface, nb::handle remote_type);

// Takes a new reference from the Python API, and throws the error that null stands for.
inline nb::object checked(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

inline bool is_sequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }
inline std::span<PyObject*> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}
template <class Test>
bool any_item(PyObject* sequence, const Test& test) {
  return std::ranges::any_of(items_of(sequence), test);
}

inline bool is_true(nb::handle object) {
  return object.ptr() != Py_False && PyObject_IsTrue(object.ptr()) > 0;
}
// Several of these precede every kernel, so a C function of no arguments is entered directly.
inline nb::object call_without_arguments(PyObject* function) {
  const bool direct =
      PyCFunction_CheckExact(function) && PyCFunction_GET_FLAGS(function) == METH_NOARGS;
  return checked(direct
                     ? PyCFunction_GET_FUNCTION(function)(PyCFunction_GET_SELF(function), nullptr)
                     : PyObject_CallNoArgs(function));
}
inline bool ask(PyObject* function) { return is_true(call_without_arguments(function)); }
inline bool ask(PyObject* function, PyObject* argument) {
  return is_true(checked(PyObject_Vectorcall(function, &argument, 1, nullptr)));
}

// At exit, Python ends a daemon thread that wants the GIL by unwinding its stack. Our destructors
// would then use Python without the GIL, so the thread stops here instead, as it does from 3.14 on.
template <class Body>
void park_if_ended(const Body& body) {
  struct Parking {
    bool ended = true;
    ~Parking() {
      while (ended) pause();
    }
  } parking;
  body();
  parking.ended = false;
}

// A call that may release the GIL, as torch's functions and all Python code may.
inline nb::object call(nb::handle function, PyObject* args, PyObject* kwargs = nullptr) {
  PyObject* result;
  park_if_ended([&] { result = PyObject_Call(function.ptr(), args, kwargs); });
  return checked(result);
}

// While it lives, torch treats RemoteTensors as plain tensors.
class DisableTorchFunction {
 public:
  DisableTorchFunction();
  ~DisableTorchFunction();
  DisableTorchFunction(const DisableTorchFunction&) = delete;

 private:
  struct Guard;
  static Guard* idle_;
  Guard* guard_;
};

// Sets the Python error for the exception being handled.
void raise_current_exception();

// Runs the body of a function that Python calls directly.
template <class Body>
PyObject* guarded(const Body& body) {
  try {
    return body().release().ptr();
  } catch (const std::exception&) {
    raise_current_exception();
    return nullptr;
  }
}

}  // namespace rt::bindings
