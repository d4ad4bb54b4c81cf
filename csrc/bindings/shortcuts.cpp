// On small tensors, torch's way to __torch_function__ costs more than the call itself. So the
// commonest calls are caught earlier, in RemoteTensor's type slots. They are not put in its
// dictionary, because Dynamo refuses to trace a subclass's overridden methods.
#include "bindings/shortcuts.h"

#include <cstring>
#include <optional>
#include <unordered_map>

#include "bindings/dispatch.h"
#include "bindings/exchange.h"
#include "bindings/exposure.h"
#include "bindings/native_call.h"
#include "bindings/routes.h"
#include "bindings/weights.h"
#include "core/registry.h"

namespace rt::bindings {
namespace {

PyObject* tensor_attribute(const char* name) {
  return nb::getattr(reinterpret_cast<PyObject*>(torch.tensor_type), name).release().ptr();
}

bool is_number(PyObject* object) { return PyFloat_CheckExact(object) || PyLong_CheckExact(object); }

// Anything else might have a __torch_function__ of its own.
bool is_ordinary(PyObject* object) {
  if (is_sequence(object))
    return !any_item(object, [](PyObject* item) { return !PyLong_CheckExact(item); });
  return is_ordinary_tensor(object) || is_number(object) || object == Py_None;
}

// Whether torch would hand a call on ordinary arguments straight to us.
bool we_are_next() {
  return ask(torch.torch_function_enabled) && !ask(torch.function_mode_enabled);
}

// Runs `body`, a call into torch, with torch functions disabled for a view or for metadata.
template <class Body>
nb::object run_in_torch(bool as_view, const Body& body) {
  std::optional<DisableTorchFunction> off;
  if (as_view && ask(torch.torch_function_enabled)) off.emplace();
  PyObject* made;
  park_if_ended([&] { made = body(); });
  nb::object result = checked(made);
  if (off) wrap_results(made, torch.remote_type, nullptr, nullptr);
  return result;
}

// `method` is torch's, unbound, and `args` begins with the tensor.
PyObject* call_method(PyObject* method, PyObject* const* args, Py_ssize_t count,
                      PyObject* keywords) {
  return guarded([&] {
    const Route& route = *find_route(method);
    const Py_ssize_t total = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    const bool ordinary =
        count > 0 && !route.handler && std::all_of(args, args + total, is_ordinary);
    // Only torch's parser knows which keywords a method has.
    if (ordinary && !route.overloads.empty() && !keywords && we_are_next()) {
      return dispatch(method, std::span(args, count));
    }
    const bool as_view = ordinary && route.overloads.empty();
    nb::object result =
        run_in_torch(as_view, [&] { return PyObject_Vectorcall(method, args, count, keywords); });
    return as_view && ask(torch.torch_function_enabled) ? keep_beside(args[0], result) : result;
  });
}

nb::object get_property(PyObject* self, PyObject* name) {
  std::optional<DisableTorchFunction> off;
  if (!ask(torch.function_mode_enabled)) off.emplace();  // A mode may answer for the user's tensor.
  nb::object value = checked(PyObject_GenericGetAttr(self, name));
  off.reset();
  if (is_tensor(value.ptr()) && ask(torch.torch_function_enabled)) {
    wrap(value.ptr(), torch.remote_type);
    return keep_beside(self, value);
  }
  return value;
}

// By interned name: a function closed over torch's method, or null for a property.
using Shortcuts = std::unordered_map<PyObject*, PyObject*>;
Shortcuts &attributes = *new Shortcuts, &weight_attributes = *new Shortcuts;

void add_shortcuts(Shortcuts& shortcuts, nb::iterable names, decltype(call_method) function) {
  for (nb::handle name : names) {
    PyObject* key =
        checked(PyUnicode_InternFromString(nb::cast<const char*>(name))).release().ptr();
    PyObject* original = tensor_attribute(PyUnicode_AsUTF8(key));
    if (!shortcuts.emplace(key, nullptr).second || !PyCallable_Check(original)) continue;
    auto* definition = new PyMethodDef{
        PyUnicode_AsUTF8(key), reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)),
        METH_FASTCALL | METH_KEYWORDS, nullptr};
    shortcuts[key] = checked(PyCFunction_New(definition, original)).release().ptr();
  }
}

nb::object get_method(PyObject* self, PyObject* name, PyObject* shortcut) {
  nb::object method = checked(PyObject_GenericGetAttr(self, name));
  if (!PyCFunction_Check(method.ptr())) return method;  // Someone has replaced it.
  // Dynamo knows a tensor's method by its `__self__` and `__name__`.
  return checked(PyMethod_New(shortcut, self));
}

PyObject* get_attribute(PyObject* self, PyObject* name) {
  if (Py_TYPE(self) != torch.remote_type) return PyObject_GenericGetAttr(self, name);
  return guarded([&] {
    notice_attribute(self, name);
    const auto entry = attributes.find(name);
    if (entry == attributes.end()) return nb::steal(PyObject_GenericGetAttr(self, name));
    return entry->second ? get_method(self, name, entry->second) : get_property(self, name);
  });
}

PyObject* get_weight_attribute(PyObject* self, PyObject* name);

// Whether the wrapper's metadata is the weight's, and nothing else has a say. A tensor with a
// method in hand may have stopped being a wrapper since.
bool speaks_for_itself(PyObject* weight) {
  return Py_TYPE(weight)->tp_getattro == get_weight_attribute && we_are_next() &&
         !ask(torch.jit_tracing) && is_current(weight);
}

PyObject* call_weight_method(PyObject* method, PyObject* const* args, Py_ssize_t count,
                             PyObject* keywords) {
  return guarded([&] {
    const Route* const route = find_route(method);
    const bool is_direct = count > 0 && !(route && route->handler) && speaks_for_itself(args[0]);
    return run_in_torch(is_direct,
                        [&] { return PyObject_Vectorcall(method, args, count, keywords); });
  });
}

PyObject* get_weight_attribute(PyObject* self, PyObject* name) {
  const auto entry = weight_attributes.find(name);
  if (entry == weight_attributes.end()) return PyObject_GenericGetAttr(self, name);
  return guarded([&] {
    if (entry->second) return get_method(self, name, entry->second);
    return run_in_torch(speaks_for_itself(self),
                        [&] { return PyObject_GenericGetAttr(self, name); });
  });
}

PyObject* get_item(PyObject* self, PyObject* index) {
  return guarded([&] {
    static const Route* const route = find_route(tensor_attribute("__getitem__"));
    const bool as_view =
        Py_TYPE(self) == torch.remote_type && indexes_a_view(index) && !route->handler;
    return run_in_torch(
        as_view, [&] { return torch.tensor_type->tp_as_mapping->mp_subscript(self, index); });
  });
}

// `self[index] = number` as a fill of the view, if the host's kernel takes that.
bool fill_view(PyObject* self, PyObject* index, PyObject* number) {
  static PyObject *const assign = tensor_attribute("__setitem__"), *const fill =
                                                                       tensor_attribute("fill_");
  const Route* const route = find_route(assign);
  if ((route && route->handler) || !we_are_next() || active_mode()) return false;
  const DisableTorchFunction off;
  Tensor whole;
  if (borrow_tensor(self, whole) || &whole.device() != &host_device()) return false;
  const nb::object view = run_in_torch(
      false, [&] { return torch.tensor_type->tp_as_mapping->mp_subscript(self, index); });
  return try_kernel(fill, nb::make_tuple(view, nb::handle(number)).ptr());
}

// A null value deletes.
int set_item(PyObject* self, PyObject* index, PyObject* value) {
  const nb::object done = nb::steal(guarded([&] {
    const bool fills = value && (is_number(value) || PyBool_Check(value)) &&
                       Py_TYPE(self) == torch.remote_type && indexes_a_view(index);
    if (fills && fill_view(self, index, value)) return nb::none();
    int status;
    park_if_ended(
        [&] { status = torch.tensor_type->tp_as_mapping->mp_ass_subscript(self, index, value); });
    if (status != 0) throw nb::python_error();
    return nb::none();
  }));
  return done ? 0 : -1;
}

struct Operator {
  binaryfunc PyNumberMethods::* slot;
  const char *method, *special, *reflected;
  const char* method_after_number = nullptr;  // What torch makes of `number + tensor`.
};
constexpr Operator kOperators[] = {
    {&PyNumberMethods::nb_add, "add", "__add__", "__radd__", "add"},
    {&PyNumberMethods::nb_subtract, "sub", "__sub__", "__rsub__", "__rsub__"},
    {&PyNumberMethods::nb_multiply, "mul", "__mul__", "__rmul__", "mul"},
    {&PyNumberMethods::nb_true_divide, "div", "__truediv__", "__rtruediv__"},
    {&PyNumberMethods::nb_matrix_multiply, "matmul", "__matmul__", "__rmatmul__"},
    {&PyNumberMethods::nb_and, "__and__", "__and__", "__rand__"},
    {&PyNumberMethods::nb_or, "__or__", "__or__", "__ror__"},
    {&PyNumberMethods::nb_inplace_add, "add_", "__iadd__", nullptr},
    {&PyNumberMethods::nb_inplace_subtract, "sub_", "__isub__", nullptr},
    {&PyNumberMethods::nb_inplace_multiply, "mul_", "__imul__", nullptr},
};

template <size_t Index>
PyObject* apply_operator(PyObject* left, PyObject* right) {
  return guarded([&] {
    constexpr Operator kOperator = kOperators[Index];
    static PyObject* const method = tensor_attribute(kOperator.method);
    PyObject* const operands[] = {left, right};
    const bool takes_number =
        kOperator.slot != &PyNumberMethods::nb_matrix_multiply && is_number(right);
    if (is_ordinary_tensor(left) && (takes_number || is_ordinary_tensor(right)) && we_are_next()) {
      return dispatch(method, operands);
    }
    if constexpr (kOperator.method_after_number != nullptr) {
      static PyObject* const swapped = tensor_attribute(kOperator.method_after_number);
      if (is_number(left) && Py_TYPE(right) == torch.remote_type && we_are_next())
        return dispatch(swapped, std::array{right, left});
    }
    // Otherwise, what Python would have done.
    const auto ask_operand = [](PyObject* operand, const char* name, PyObject* other) {
      return call(nb::getattr(operand, name), nb::make_tuple(nb::handle(other)).ptr());
    };
    nb::object result = is_tensor(left) ? ask_operand(left, kOperator.special, right)
                                        : nb::borrow(Py_NotImplemented);
    const auto has_this_slot = [&](PyObject* operand) {
      return is_tensor(operand) &&
             Py_TYPE(operand)->tp_as_number->*kOperator.slot == apply_operator<Index>;
    };
    const bool reflects = kOperator.reflected && has_this_slot(right) && !has_this_slot(left);
    return result.is(Py_NotImplemented) && reflects ? ask_operand(right, kOperator.reflected, left)
                                                    : result;
  });
}

PyObject* compare(PyObject* self, PyObject* other, int comparison) {
  return guarded([&] {
    // In the order of Py_LT to Py_GE.
    static PyObject* const methods[] = {tensor_attribute("lt"),     tensor_attribute("le"),
                                        tensor_attribute("__eq__"), tensor_attribute("ne"),
                                        tensor_attribute("gt"),     tensor_attribute("ge")};
    if (Py_TYPE(self) == torch.remote_type && (is_number(other) || is_ordinary_tensor(other)) &&
        we_are_next()) {
      return dispatch(methods[comparison], std::array{self, other});
    }
    return run_in_torch(false,
                        [&] { return torch.tensor_type->tp_richcompare(self, other, comparison); });
  });
}

PyObject* invert(PyObject* self) {
  return guarded([&] {
    static PyObject* const method = tensor_attribute("__invert__");
    if (Py_TYPE(self) == torch.remote_type && we_are_next()) return dispatch(method, {&self, 1});
    return run_in_torch(false, [&] { return torch.tensor_type->tp_as_number->nb_invert(self); });
  });
}

}  // namespace

PyObject* get_attribute_by_text(PyObject* self, char* text) {
  static PyObject* const usual = PyUnicode_InternFromString("__torch_function__");
  if (std::strcmp(text, "__torch_function__") == 0) return PyObject_GenericGetAttr(self, usual);
  return guarded([&] { return checked(PyObject_GetAttr(self, nb::str(text).ptr())); });
}

void install_shortcuts(nb::iterable names) {
  add_shortcuts(attributes, names, call_method);
  for (const auto& [name, method] : attributes) {
    require(!method || find_route(PyCFunction_GET_SELF(method)),
            "a method with a shortcut needs a route");
  }
  PyTypeObject& type = *torch.remote_type;
  type.tp_getattro = get_attribute;
  type.tp_getattr = get_attribute_by_text;
  type.tp_as_mapping->mp_subscript = get_item;
  type.tp_as_mapping->mp_ass_subscript = set_item;
  type.tp_richcompare = compare;
  type.tp_as_number->nb_invert = invert;
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    ((type.tp_as_number->*kOperators[Index].slot = apply_operator<Index>), ...);
  }(std::make_index_sequence<std::size(kOperators)>{});
  PyType_Modified(&type);
}

void install_weight_shortcuts(nb::type_object given, nb::iterable metadata) {
  add_shortcuts(weight_attributes, metadata, call_weight_method);
  PyTypeObject& type = *reinterpret_cast<PyTypeObject*>(given.ptr());
  type.tp_getattro = get_weight_attribute;
  type.tp_getattr = get_attribute_by_text;
  constexpr auto kMatmul = &PyNumberMethods::nb_matrix_multiply;
  type.tp_as_number->*kMatmul =
      apply_operator<std::ranges::find(kOperators, kMatmul, &Operator::slot) - kOperators>;
  PyType_Modified(&type);
}

}  // namespace rt::bindings
