// Half of a model's calls only read metadata or make a view, and the round trip through
// __torch_function__ would cost more than they do. So RemoteTensor's attribute lookup runs them
// with dispatch off. It is done in the type's slot, not in its dictionary, because Dynamo refuses
// to trace a subclass's overridden methods.
#include <string>
#include <unordered_map>

#include "bindings/dispatch.h"
#include "bindings/exchange.h"

namespace rt::bindings {
namespace {

struct Shortcut {
  bool is_property;
  PyMethodDef definition;
};

// By interned name.
auto& shortcuts = *new std::unordered_map<PyObject*, Shortcut>;

// Anything else might have a __torch_function__ of its own.
bool is_inert(PyObject* object) {
  if (PyTuple_Check(object) || PyList_Check(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(object),
                       [](PyObject* item) { return PyLong_CheckExact(item); });
  }
  return PyLong_CheckExact(object) || object == Py_None;
}

PyObject* call_method(PyObject* method, PyObject* const* args, Py_ssize_t count,
                      PyObject* keywords) {
  const Py_ssize_t total = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  return guarded([&] {
    const auto run = [&] {
      PyObject* result;
      park_if_ended([&] { result = PyObject_Vectorcall(method, args, count, keywords); });
      return checked(result);
    };
    if (!std::all_of(args, args + total, is_inert) || !ask(torch.dispatch_enabled)) return run();
    const DispatchOff off;
    nb::object result = run();
    adopt_results(result.ptr(), torch.remote_type, nullptr, nullptr);
    return result;
  });
}

PyObject* get_attribute(PyObject* self, PyObject* name) {
  const auto entry = Py_TYPE(self) == torch.remote_type ? shortcuts.find(name) : shortcuts.end();
  if (entry == shortcuts.end()) return PyObject_GenericGetAttr(self, name);
  return guarded([&] {
    if (entry->second.is_property) {
      const DispatchOff off;
      return checked(PyObject_GenericGetAttr(self, name));
    }
    nb::object method = checked(PyObject_GenericGetAttr(self, name));
    if (!PyCFunction_Check(method.ptr())) return method;  // Someone has replaced it.
    return checked(PyCFunction_New(&entry->second.definition, method.ptr()));
  });
}

}  // namespace

void install_shortcuts(nb::iterable names) {
  for (nb::handle name : names) {
    PyObject* key =
        checked(PyUnicode_InternFromString(nb::cast<const char*>(name))).release().ptr();
    const nb::object attribute = nb::getattr(reinterpret_cast<PyObject*>(torch.tensor_type), key);
    shortcuts[key] = {
        !PyCallable_Check(attribute.ptr()),
        {PyUnicode_AsUTF8(key), reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_method)),
         METH_FASTCALL | METH_KEYWORDS, nullptr}};
  }
  torch.remote_type->tp_getattro = get_attribute;
  PyType_Modified(torch.remote_type);
}

}  // namespace rt::bindings
