// Half of a model's calls only read metadata or make a view, and the round trip through
// __torch_function__ would cost more than they do. So RemoteTensor's attribute lookup runs them
// with dispatch off. It is done in the type's slot, not in its dictionary, because Dynamo refuses
// to trace a subclass's overridden methods.
#include <cstring>
#include <optional>
#include <unordered_map>

#include "bindings/dispatch.h"
#include "bindings/exchange.h"
#include "bindings/routes.h"

namespace rt::bindings {
namespace {

struct Shortcut {
  const Route* route;  // Null for a property.
  PyMethodDef definition;
  PyObject* function = nullptr;  // call_method, closed over torch's unbound method.
};

// By interned name.
auto& shortcuts = *new std::unordered_map<PyObject*, Shortcut>;

PyObject* get_item_function;

// Anything else might have a __torch_function__ of its own.
bool is_inert(PyObject* object) {
  if (PyTuple_Check(object) || PyList_Check(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(object),
                       [](PyObject* item) { return PyLong_CheckExact(item); });
  }
  return PyLong_CheckExact(object) || object == Py_None;
}

// Runs one of torch's methods, with dispatch off if the call is a `usual` one.
template <class Method>
nb::object as_view(bool usual, const Method& method) {
  std::optional<DispatchOff> off;
  if (usual && ask(torch.dispatch_enabled)) off.emplace();
  PyObject* made;
  park_if_ended([&] { made = method(); });
  nb::object result = checked(made);
  if (off) adopt_results(made, torch.remote_type, nullptr, nullptr);
  return result;
}

PyObject* call_method(PyObject* method, PyObject* const* args, Py_ssize_t count,
                      PyObject* keywords) {
  const Py_ssize_t total = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  return guarded([&] {
    return as_view(total > 0 && std::all_of(args + 1, args + total, is_inert),
                   [&] { return PyObject_Vectorcall(method, args, count, keywords); });
  });
}

PyObject* get_attribute(PyObject* self, PyObject* name) {
  const auto entry = Py_TYPE(self) == torch.remote_type ? shortcuts.find(name) : shortcuts.end();
  if (entry == shortcuts.end()) return PyObject_GenericGetAttr(self, name);
  return guarded([&] {
    if (!entry->second.route) {
      const DispatchOff off;
      return checked(PyObject_GenericGetAttr(self, name));
    }
    nb::object method = checked(PyObject_GenericGetAttr(self, name));
    // Someone may have replaced the method, or registered an implementation of it.
    if (!PyCFunction_Check(method.ptr()) || entry->second.route->handler) return method;
    // Dynamo knows a tensor's method by its `__self__` and `__name__`.
    return checked(PyMethod_New(entry->second.function, self));
  });
}

// torch asks for `__torch_function__` by C string, several times a call. This slot spares it
// making and interning a Python string each time.
PyObject* get_attribute_by_text(PyObject* self, char* text) {
  static PyObject* const usual = PyUnicode_InternFromString("__torch_function__");
  if (std::strcmp(text, "__torch_function__") == 0) return PyObject_GenericGetAttr(self, usual);
  return guarded([&] { return checked(PyObject_GetAttr(self, nb::str(text).ptr())); });
}

PyObject* get_item(PyObject* self, PyObject* index) {
  const binaryfunc original = torch.tensor_type->tp_as_mapping->mp_subscript;
  const bool usual = Py_TYPE(self) == torch.remote_type && indexes_a_view(index) &&
                     !find_route(get_item_function)->handler;
  return guarded([&] { return as_view(usual, [&] { return original(self, index); }); });
}

}  // namespace

void install_shortcuts(nb::iterable names) {
  for (nb::handle name : names) {
    PyObject* key =
        checked(PyUnicode_InternFromString(nb::cast<const char*>(name))).release().ptr();
    const nb::object attribute = nb::getattr(reinterpret_cast<PyObject*>(torch.tensor_type), key);
    Shortcut& shortcut = shortcuts[key] = {
        find_route(attribute.ptr()),
        {PyUnicode_AsUTF8(key), reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_method)),
         METH_FASTCALL | METH_KEYWORDS, nullptr}};
    shortcut.function =
        checked(PyCFunction_New(&shortcut.definition, attribute.ptr())).release().ptr();
  }
  get_item_function =
      nb::getattr(reinterpret_cast<PyObject*>(torch.tensor_type), "__getitem__").release().ptr();
  torch.remote_type->tp_getattro = get_attribute;
  torch.remote_type->tp_getattr = get_attribute_by_text;
  torch.remote_type->tp_as_mapping->mp_subscript = get_item;
  PyType_Modified(torch.remote_type);
}

}  // namespace rt::bindings
