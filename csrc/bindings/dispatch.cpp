#include "bindings/dispatch.h"

#include <functional>

#include "bindings/containers.h"
#include "bindings/exposure.h"
#include "bindings/native_call.h"
#include "bindings/observer.h"
#include "bindings/placement.h"
#include "bindings/streams.h"
#include "ops/dropout.h"

namespace rt::bindings {
namespace {

// Python functions, which remotetensor/dispatch documents. Never released.
struct Hooks {
  PyObject *name_of, *with_foreign_operands, *with_outputs, *beside_accelerator, *keep_on_device,
      *bring_to_device, *retry_on_device;
} hooks;

bool holds(PyObject* container, PyObject* tensor) {
  return any_leaf(container, [&](PyObject* leaf) { return leaf == tensor; });
}

bool any_discrete_device() {
  return std::ranges::count(registered_devices(), MemoryKind::Discrete, &Device::memory) > 0;
}

// One call of __torch_function__.
class Dispatch {
 public:
  Dispatch(PyTypeObject* type, PyObject* function, PyObject* args, PyObject* kwargs)
      : type_(type),
        function_(function),
        args_(args),
        kwargs_(kwargs),
        route_(find_route(function)) {}

  nb::object run(bool may_move_operands = true) {
    if (route_ && route_->handler) {
      const nb::object handler = route_->handler;  // It may be removed while it runs.
      nb::object result = call(handler, args_, kwargs_);
      if (result.ptr() != Py_NotImplemented) return result;
    }
    return observation_.time([&] { return run_unhandled(may_move_operands); });
  }

  bool try_kernel() {
    const auto try_it = [&] {
      Attempt attempt;
      try_native(*route_, args_, kwargs_, attempt);
      if (attempt.launched) report(nullptr);
      return std::move(attempt.result);
    };
    return observation_.time(try_it).is_valid();
  }

  template <class... More>
  nb::object call_hook(PyObject* hook, const More&... more) const {
    const nb::object kwargs = kwargs_ ? nb::borrow(kwargs_) : nb::dict();
    return call(hook,
                nb::make_tuple(nb::handle(function_), nb::handle(args_), kwargs, more...).ptr());
  }

 private:
  nb::object run_unhandled(bool may_move_operands) {
    Attempt attempt;
    attempt.reason = "no native kernel";
    bool on_accelerator;
    nb::object moved = nb::none();
    {
      const DisableTorchFunction off;
      if (route_ && !route_->overloads.empty()) try_native(*route_, args_, kwargs_, attempt);
      if (attempt.launched) report(nullptr);
      if (attempt.result) return attempt.result;
      if (attempt.mixes_discrete_and_host && may_move_operands)
        moved = call_hook(hooks.bring_to_device);
      on_accelerator = !is_property() &&
                       (involves_accelerator(args_) || (kwargs_ && involves_accelerator(kwargs_)));
      if (!on_accelerator && moved.is_none() && !has_formula_for(attempt))
        return fall_back(attempt);
    }
    if (!moved.is_none()) {
      const std::span arguments = items_of(moved.ptr());
      return Dispatch(type_, function_, arguments[0], arguments[1]).run(false);
    }
    if (!on_accelerator) return run_without_kernel(attempt);
    const nb::object proceed = nb::cpp_function([&] {
      const nb::object result = run_without_kernel(attempt);
      return nb::make_tuple(result, fell_back_);
    });
    return call_hook(hooks.beside_accelerator, proceed);
  }

  bool has_formula_for(const Attempt& attempt) const {
    return route_ && route_->gradient &&
           (attempt.needs_gradient || attempt.message == ops::kDrawsRandomNumbers);
  }

  nb::object run_without_kernel(const Attempt& attempt) {
    if (has_formula_for(attempt)) {
      nb::object result = call(route_->gradient, args_, kwargs_);
      if (result.ptr() != Py_NotImplemented) return result;
    }
    const DisableTorchFunction off;
    return fall_back(attempt);
  }

  // A property arrives as a fresh wrapper of its `__get__` or `__set__`.
  bool is_property() const { return !route_ && Py_TYPE(function_) == property_access_type(); }

  // An invalid call is no fallback: it goes to torch only for torch's own exception.
  nb::object fall_back(const Attempt& attempt) {
    const Reported reported = route_ ? route_->reported : Reported::Always;
    const bool counts =
        (reported == Reported::Always && !is_property()) ||
        (reported == Reported::UnlessView && !indexes_a_view(PyTuple_GET_ITEM(args_, 1)));
    if (counts && !attempt.is_invalid) report(attempt.reason);
    if (reported != Reported::Never && !is_property()) notice_streams();
    nb::object result = run_in_torch();
    if (reported == Reported::Never || is_property()) notice_call(function_, args_);
    if ((counts && attempt.is_invalid) ||
        (reported == Reported::UnlessUnchanged && is_tensor(result.ptr()) &&
         !holds(args_, result.ptr()))) {
      report(attempt.reason);
    }
    if (!is_property() || !names_another_tensor())
      wrap_results(result.ptr(), type_, args_, kwargs_);
    return result;
  }

  nb::object run_in_torch() const {
    static PyObject* const out_name = PyUnicode_InternFromString("out");
    PyObject* out = kwargs_ ? PyDict_GetItem(kwargs_, out_name) : nullptr;
    try {
      return out && out != Py_None ? call_hook(hooks.with_outputs)
                                   : call(function_, args_, kwargs_);
    } catch (const nb::python_error& error) {
      if (!any_discrete_device() || !error.matches(PyExc_RuntimeError)) throw;
      nb::object result = call_hook(hooks.retry_on_device, error.value());
      if (result.ptr() == Py_NotImplemented) throw;
      return result;
    }
  }

  static PyTypeObject* property_access_type() {
    static PyTypeObject* const type = Py_TYPE(nb::getattr(torch.requires_grad, "__get__").ptr());
    return type;
  }

  // `_base` is someone's existing tensor, not a result.
  bool names_another_tensor() const {
    const nb::object name = nb::getattr(nb::getattr(function_, "__self__"), "__name__", nb::none());
    return name.equal(nb::str("_base"));
  }

  void report(FallbackReason reason) {
    fell_back_ = reason;
    if (!Observation::is_wanted()) return;
    observation_.report(route_ ? route_->name : nb::handle(hooks.name_of)(nb::handle(function_)),
                        reason);
  }

  PyTypeObject* const type_;
  PyObject *const function_, *const args_, *const kwargs_;
  const Route* const route_;
  Observation observation_;
  bool fell_back_ = false;
};

// (cls, func, types, args=(), kwargs=None)
PyObject* torch_function(PyObject*, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  return guarded([&] {
    PyObject* slots[5] = {};
    std::copy_n(given, std::min<Py_ssize_t>(count, 5), slots);
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      const char* names[] = {"cls", "func", "types", "args", "kwargs"};
      for (int slot = 0; slot < 5; ++slot) {
        if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, i), names[slot]) == 0) {
          slots[slot] = given[count + i];
        }
      }
    }
    const auto [cls, function, types, args, kwargs] = slots;
    const auto is_ours = [](PyObject* type) {
      return PyType_Check(type) &&
             PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(type), torch.remote_type);
    };
    require(cls && function && types && is_ours(cls) &&
                (!kwargs || kwargs == Py_None || PyDict_Check(kwargs)),
            "expected __torch_function__(func, types, args=(), kwargs=None)");
    const nb::object positional = checked(args ? PySequence_Tuple(args) : PyTuple_New(0));
    Dispatch dispatch(reinterpret_cast<PyTypeObject*>(cls), function, positional.ptr(),
                      kwargs == Py_None ? nullptr : kwargs);
    const bool foreign = any_item(checked(PySequence_Tuple(types)).ptr(), [&](PyObject* type) {
      return !is_ours(type) && type != reinterpret_cast<PyObject*>(torch.tensor_type) &&
             type != reinterpret_cast<PyObject*>(torch.parameter_type);
    });
    return foreign ? dispatch.call_hook(hooks.with_foreign_operands) : dispatch.run();
  });
}

PyMethodDef torch_function_definition{
    "torch_function", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(torch_function)),
    METH_FASTCALL | METH_KEYWORDS, nullptr};

}  // namespace

nb::object dispatch(PyObject* function, std::span<PyObject* const> args) {
  const nb::object tuple = checked(PyTuple_New(args.size()));
  for (size_t i = 0; i < args.size(); ++i) PyTuple_SET_ITEM(tuple.ptr(), i, Py_NewRef(args[i]));
  return Dispatch(torch.remote_type, function, tuple.ptr(), nullptr).run();
}

bool try_kernel(PyObject* function, PyObject* args) {
  return Dispatch(torch.remote_type, function, args, nullptr).try_kernel();
}

bool indexes_a_view(PyObject* index) {
  if (PyTuple_Check(index)) return !any_item(index, std::not_fn(indexes_a_view));
  return index == Py_None || index == Py_Ellipsis || PySlice_Check(index) ||
         PyLong_CheckExact(index);
}

void wrap_results(PyObject* result, PyTypeObject* type, PyObject* args, PyObject* kwargs,
                  int depth) {
  if (Py_TYPE(result) == torch.tensor_type) {
    if (!(args && holds(args, result)) && !(kwargs && holds(kwargs, result))) wrap(result, type);
  } else if (is_sequence(result)) {
    // A list of numbers, such as tolist's, is not worth walking.
    any_item(result, [&](PyObject* item) {
      wrap_results(item, type, args, kwargs, deeper(depth));
      return PyList_Check(result) && (PyFloat_Check(item) || PyLong_Check(item));
    });
  }
}

nb::object keep_beside(PyObject* source, nb::object result) {
  // A tracer's mode answers with a tensor of its own, which has no memory to move.
  const Device* device = is_ordinary_tensor(result.ptr()) ? mapped_device_of(source) : nullptr;
  if (!device || device == mapped_device_of(result.ptr())) return result;
  return call(hooks.keep_on_device, nb::make_tuple(nb::handle(source), result).ptr());
}

void define_dispatch(nb::module_& module) {
  module.attr("torch_function") = checked(PyCFunction_New(&torch_function_definition, nullptr));
  module.def("set_hooks",
             [](nb::callable name_of, nb::callable with_foreign_operands, nb::callable with_outputs,
                nb::callable beside_accelerator, nb::callable keep_on_device,
                nb::callable bring_to_device, nb::callable retry_on_device) {
               hooks = {name_of.release().ptr(),        with_foreign_operands.release().ptr(),
                        with_outputs.release().ptr(),   beside_accelerator.release().ptr(),
                        keep_on_device.release().ptr(), bring_to_device.release().ptr(),
                        retry_on_device.release().ptr()};
             });
}

}  // namespace rt::bindings
