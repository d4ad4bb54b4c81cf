#include "bindings/weights.h"

#include "bindings/arguments.h"
#include "bindings/native_call.h"
#include "bindings/observer.h"
#include "ops/matching.h"

namespace rt::bindings {
namespace {

// Not its subclasses, whose bytes may mean something else.
PyTypeObject* quantized_type = nullptr;

struct Names {
  PyObject *shared, *successor, *packed, *transposed, *matrix, *ndim;
} names;

nb::object attribute(PyObject* object, PyObject* name) {
  return checked(PyObject_GenericGetAttr(object, name));
}

int rank_of(PyObject* tensor) { return nb::cast<int>(attribute(tensor, names.ndim)); }

constexpr int kAbsent = -1, kAnyRank = 0;

// Where a float operation has its operands, and which way round it takes the weight.
struct Form {
  std::string_view op;
  int input, weight, bias;
  bool transposed;
  int input_rank = kAnyRank;

  bool is_lookup() const { return op == "embedding"; }
};
constexpr Form kForms[] = {
    {"linear", 0, 1, 2, false},          {"matmul", 0, 1, kAbsent, true},
    {"mm", 0, 1, kAbsent, true, 2},      {"addmm", 1, 2, 0, true, 2},
    {"embedding", 0, 1, kAbsent, false},
};

const Form* form_of(const Route* route) {
  if (!route || route->overloads.empty()) return nullptr;
  const Form* form = std::ranges::find(kForms, route->overloads[0].op->name, &Form::op);
  return form == std::end(kForms) ? nullptr : form;
}

// Whether the arguments that the packed operation lacks make no difference.
bool has_plain_options(const Form& form, const Arguments& arguments, nb::handle rows) {
  if (form.is_lookup()) {
    const nb::handle padding = arguments.objects[2];
    return padding.is_none() || (-rows <= padding && padding < rows);
  }
  const auto is_one = [](nb::handle factor) { return !factor || factor.equal(nb::int_(1)); };
  return is_one(arguments.objects[3]) && is_one(arguments.objects[4]);  // addmm's beta and alpha
}

// The arguments of `quantized_linear` or `quantized_embedding` that make the same call, or None.
// Torch functions are disabled. Only a frozen weight is served: writing a trainable tensor into
// one makes it need a gradient.
nb::object packed_operands(const Route* route, PyObject* args, PyObject* kwargs) {
  const Form* form = form_of(route);
  Arguments arguments;
  if (!form || !match(*route, route->overloads[0], args, kwargs, arguments)) return nb::none();
  PyObject* const weight = arguments.objects[form->weight];
  const nb::handle input = arguments.objects[form->input];
  if (arguments.destination || Py_TYPE(weight) != quantized_type || !is_current(weight) ||
      requires_grad(weight) || rank_of(weight) != 2 ||
      is_true(attribute(weight, names.transposed)) != form->transposed ||
      (form->input_rank != kAnyRank && rank_of(input.ptr()) != form->input_rank)) {
    return nb::none();
  }
  const nb::object packed = attribute(weight, names.packed);
  const nb::object matrix = attribute(weight, names.matrix);
  const nb::object format = matrix[0], rows = matrix[1], cols = matrix[2], dtype = matrix[3];
  if (!has_plain_options(*form, arguments, rows)) return nb::none();
  if (form->is_lookup()) return nb::make_tuple(input, packed, format, rows, cols, dtype);
  PyObject* const bias = form->bias == kAbsent ? nullptr : arguments.objects[form->bias];
  return nb::make_tuple(input, packed, format, rows, nb::handle(bias ? bias : Py_None), cols,
                        dtype);
}

const Route& route_to(const char* op) {
  Route* route = new Route;
  route->overloads = {overload_of(*ops::overloads_of(op).front())};
  return *route;
}

// Null, with nothing done, unless a kernel takes the call as it is.
nb::object try_packed(PyObject* function, PyObject* args, PyObject* kwargs) {
  static const Route &linear = route_to("quantized_linear"),
                     &lookup = route_to("quantized_embedding");
  const Route* const route = find_route(function);
  const Form* const form = form_of(route);
  if (!form || route->handler || active_mode()) return {};
  const DisableTorchFunction off;
  const nb::object operands = packed_operands(route, args, kwargs);
  if (operands.is_none()) return {};
  Observation observation;
  return observation.time([&] {
    Attempt attempt;
    try_native(form->is_lookup() ? lookup : linear, operands.ptr(), nullptr, attempt);
    if (attempt.launched) observation.report(route->name, nullptr);
    return std::move(attempt.result);
  });
}

// (cls, func, types, args, kwargs=None)
PyObject* torch_function(PyObject* in_python, PyObject* const* given, Py_ssize_t count,
                         PyObject* keywords) {
  return guarded([&] {
    PyObject* const kwargs = count == 5 && given[4] != Py_None ? given[4] : nullptr;
    if ((count == 4 || count == 5) && !keywords && PyTuple_Check(given[3]) &&
        (!kwargs || PyDict_Check(kwargs))) {
      if (nb::object result = try_packed(given[1], given[3], kwargs)) return result;
    }
    PyObject* result;
    park_if_ended([&] { result = PyObject_Vectorcall(in_python, given, count, keywords); });
    return checked(result);
  });
}

PyMethodDef torch_function_definition{
    "torch_function", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(torch_function)),
    METH_FASTCALL | METH_KEYWORDS, nullptr};

}  // namespace

bool is_current(PyObject* weight) {
  return attribute(attribute(weight, names.shared).ptr(), names.successor).is_none();
}

void define_weights(nb::module_& module) {
  const auto name = PyUnicode_InternFromString;
  names = {name("shared"),     name("successor"), name("packed"),
           name("transposed"), name("matrix"),    name("ndim")};
  module.def("set_quantized_type", [](nb::type_object type) {
    quantized_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  });
  module.def("packed_operands", [](nb::handle function, nb::tuple args, nb::dict kwargs) {
    return packed_operands(find_route(function.ptr()), args.ptr(), kwargs.ptr());
  });
  module.def("with_packed_calls", [](nb::callable in_python) {
    return checked(PyCFunction_New(&torch_function_definition, in_python.ptr()));
  });
}

}  // namespace rt::bindings
