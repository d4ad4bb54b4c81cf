#include "bindings/torch.h"

#include <dlfcn.h>

#include "core/error.h"
#include "core/parallel.h"
#include "core/registry.h"

namespace rt::bindings {
namespace {

// From torch's stable C interface. Sharing its threads keeps two pools from fighting for cores.
int32_t (*torch_get_num_threads)(uint32_t* count);
int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, ThreadPool::Body,
                              void* context);

constexpr ThreadPool kTorchThreads{
    [] {
      uint32_t count = 1;
      torch_get_num_threads(&count);
      return static_cast<int>(count);
    },
    [](int64_t count, ThreadPool::Body body, void* context) {
      if (torch_parallel_for(0, count, 1, body, context))
        throw std::runtime_error("torch's thread pool failed");
    },
};

template <class Function>
bool find(Function& function, void* library, const char* name) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function;
}

template <class Function>
void look_up(Function& function, void* library, const char* name) {
  if (!find(function, library, name))
    unsupported("this torch has no ", name, ": remotetensor needs torch 2.11 or later");
}

bool (*torch_is_neg)(const void* tensor);

// Every operand is asked, and torch's method lets go of the GIL to read that one bit.
PyMethodDef is_neg_definition{
    "is_neg", [](PyObject*, PyObject* tensor) { return PyBool_FromLong(torch_is_neg(tensor + 1)); },
    METH_O, nullptr};

// Whether torch's C++ tensor, which is one address, directly follows an object's header.
bool starts_with_tensor(nb::handle object, nb::handle address) {
  return *reinterpret_cast<void* const*>(object.ptr() + 1) == PyLong_AsVoidPtr(address.ptr());
}

}  // namespace

Torch torch;

void connect_to_torch(nb::handle interface, nb::handle remote_type) {
  const auto keep = [](nb::object object) { return object.release().ptr(); };
  const auto get = [&](const char* name) { return keep(interface.attr(name)); };
  const auto type = [](PyObject* object) { return reinterpret_cast<PyTypeObject*>(object); };
  const nb::object module = interface.attr("torch");

  torch.exchange = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(get("exchange_api"), "dlpack_exchange_api"));
  if (!torch.exchange) throw nb::python_error();
  require_supported(torch.exchange->version.major == dlpack::kVersion.major,
                    "torch speaks another DLPack version");

  torch.tensor_type = type(keep(module.attr("Tensor")));
  torch.parameter_type = type(keep(module.attr("nn").attr("Parameter")));
  torch.remote_type = type(keep(nb::borrow(remote_type)));
  torch.device_type = type(keep(module.attr("device")));
  for (int i = 0; i < kDTypeCount; ++i) torch.dtypes[i] = keep(module.attr(name_of(DType(i))));
  const char* formats[] = {"preserve_format", "contiguous_format", "channels_last",
                           "channels_last_3d"};
  for (int i = 0; i < 4; ++i) torch.memory_formats[i] = keep(module.attr(formats[i]));
  torch.cpu_device = keep(module.attr("device")(host_device().name().c_str()));
  torch.default_dtype = keep(module.attr("get_default_dtype"));
  torch.empty_strided = keep(module.attr("empty_strided"));
  torch.out_of_memory_error = keep(module.attr("OutOfMemoryError"));
  torch.inference_mode_enabled = keep(module.attr("is_inference_mode_enabled"));
  torch.requires_grad = keep(module.attr("Tensor").attr("requires_grad"));
  torch.is_neg = keep(module.attr("Tensor").attr("is_neg"));
  torch.is_inference = keep(module.attr("Tensor").attr("is_inference"));

  torch.torch_function_enabled = get("torch_function_enabled");
  torch.function_mode_enabled = get("function_mode_enabled");
  torch.disable_torch_function = get("disable_torch_function");
  torch.autocast_enabled = get("autocast_enabled");
  torch.functorch_active = get("functorch_active");
  torch.jit_tracing = get("jit_tracing");
  torch.dispatch_mode_count = get("dispatch_mode_count");
  torch.pre_dispatch_active = get("pre_dispatch_active");
  torch.forward_ad_is_ignored = get("forward_ad_is_ignored");
  torch.forward_ad_state = get("forward_ad_state");
  torch.forward_ad_level_name = get("forward_ad_level_name");
  torch.increment_versions = get("increment_versions");
  torch.profiler_state = get("profiler_state");
  torch.profiler_flag_name = get("profiler_flag_name");
  torch.profiler_event = get("profiler_event");

  // A lookup in torch's extension module also searches the libraries that it depends on.
  void* library =
      dlopen(nb::cast<const char*>(interface.attr("extension_path")), RTLD_NOW | RTLD_NOLOAD);
  require(library, "torch's extension module is not loaded");
  look_up(torch_get_num_threads, library, "torch_get_num_threads");
  look_up(torch_parallel_for, library, "torch_parallel_for");
  look_up(torch.grad_enabled, library, "aoti_torch_grad_mode_is_enabled");
  if (find(torch.end_event, library, "aoti_record_function_end"))
    find(torch.start_event, library, "aoti_record_function_start");
  const nb::object sample = interface.attr("tensor_and_address")();
  if (!sample.is_none() && starts_with_tensor(nb::object(sample[0]), nb::object(sample[1])) &&
      find(torch_is_neg, library, nb::cast<const char*>(nb::handle(get("is_neg_symbol"))))) {
    torch.is_neg = keep(checked(PyCFunction_New(&is_neg_definition, nullptr)));
  }
  const char* keys = nb::cast<const char*>(nb::handle(get("dispatch_keys_symbol")));
  torch.find_thread_dispatch_keys = [library, keys]() -> const void* {
#ifdef __linux__  // Elsewhere dlsym need not resolve a thread-local symbol for the calling thread.
    return dlsym(library, keys);
#else
    return nullptr;
#endif
  };
  use_thread_pool(&kTorchThreads);
}

// torch's context manager remembers the state that it replaced, so each use needs its own.
// Making one costs more than using it: they are kept in a list, which the GIL protects.
struct DisableTorchFunction::Guard {
  PyObject *enter, *exit, *no_arguments;
  Guard* next_idle;
};
DisableTorchFunction::Guard* DisableTorchFunction::idle_ = nullptr;

DisableTorchFunction::DisableTorchFunction() {
  if (!idle_) {
    const nb::object manager = nb::handle(torch.disable_torch_function)();
    idle_ = new Guard{nb::getattr(manager, "__enter__").release().ptr(),
                      nb::getattr(manager, "__exit__").release().ptr(), PyTuple_New(0), nullptr};
  }
  guard_ = idle_;
  idle_ = guard_->next_idle;
  call_without_arguments(guard_->enter);
}

DisableTorchFunction::~DisableTorchFunction() {
  Py_XDECREF(PyObject_Call(guard_->exit, guard_->no_arguments, nullptr));
  guard_->next_idle = idle_;
  idle_ = guard_;
}

void raise_current_exception() {
  try {
    throw;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const OutOfMemory& error) {
    PyErr_SetString(torch.out_of_memory_error, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const Error& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

}  // namespace rt::bindings
