#include "bindings/arguments.h"

#include <span>

#include "bindings/generators.h"
#include "ops/reals.h"

namespace rt::bindings {
namespace {

using namespace ops;

// By name, since NumPy need not be installed.
bool is_numpy_int(PyObject* object) {
  return std::string_view(Py_TYPE(object)->tp_name).starts_with("numpy.int");
}

bool is_int(PyObject* object) {
  return PyLong_Check(object) ? !PyBool_Check(object) : is_numpy_int(object);
}

template <size_t Count>
int index_in(PyObject* const (&objects)[Count], PyObject* object) {
  const auto found = std::ranges::find(objects, object);
  return found == std::end(objects) ? -1 : found - objects;
}

// Keywords in source code are interned, so the comparison of pointers usually settles it.
int index_of_keyword(std::span<const nb::object> keywords, PyObject* key) {
  for (size_t i = 0; i < keywords.size(); ++i) {
    if (keywords[i].ptr() == key) return i;
  }
  for (size_t i = 0; !PyUnicode_CHECK_INTERNED(key) && i < keywords.size(); ++i) {
    if (PyUnicode_Compare(keywords[i].ptr(), key) == 0) return i;
  }
  return -1;
}

bool is_text(PyObject* object, const char* text) {
  return PyUnicode_Check(object) && PyUnicode_CompareWithASCIIString(object, text) == 0;
}

// torch's parser also takes NumPy's names for these, and passes them on as they were given.
int index_of_numpy_keyword(const Signature& signature, PyObject* key) {
  const char* name = is_text(key, "axis") ? "dim" : is_text(key, "keepdims") ? "keepdim" : "";
  const auto found = std::ranges::find(signature.parameters, name, &Parameter::name);
  return found == signature.parameters.end() ? -1 : found - signature.parameters.begin();
}

bool is_host_device(PyObject* object) {
  if (Py_TYPE(object) != torch.device_type) return is_text(object, host_device().name().c_str());
  return PyObject_RichCompareBool(object, torch.cpu_device, Py_EQ) == 1;
}

bool accepts(unsigned kinds, PyObject* object) {
  if (object == Py_None) return kinds & kNone;
  if (PyBool_Check(object)) return kinds & kBool;
  if (PyLong_Check(object)) return kinds & (kInt | kInts);
  if (is_tensor(object)) return kinds & kTensor;
  if (PyFloat_Check(object)) return kinds & kFloat;
  if (is_sequence(object)) {
    if (kinds & kTensors) return std::ranges::all_of(items_of(object), is_tensor);
    const auto suits = [&](PyObject* item) {
      if (kinds & kReals) return PyFloat_Check(item) || is_int(item);
      return item == Py_None ? bool(kinds & kGaps) : is_int(item);
    };
    return kinds & (kInts | kReals) && items_of(object).size() <= kMaxRank &&
           std::ranges::all_of(items_of(object), suits);
  }
  if (is_numpy_int(object)) return kinds & (kInt | kInts);
  if (kinds & kGenerator) return is_generator(object);
  if (kinds & kDevice) return is_host_device(object);
  if (kinds & kText) return PyUnicode_Check(object) && PyUnicode_IS_ASCII(object);
  if (kinds & kDType) return index_in(torch.dtypes, object) >= 0;
  return kinds & kFormat && index_in(torch.memory_formats, object) >= 0;
}

// The keywords that any operation may be given.
bool match_common_keyword(PyObject* key, PyObject* value, Arguments& arguments) {
  if (is_text(key, "inplace") && PyBool_Check(value)) {
    arguments.in_place |= value == Py_True;
    return true;
  }
  if (is_text(key, "out") && (value == Py_None || is_tensor(value))) {
    if (value != Py_None) arguments.destination = value;
    return true;
  }
  return false;
}

}  // namespace

bool match(const Route& route, const Overload& overload, PyObject* args, PyObject* kwargs,
           Arguments& arguments) {
  const Signature& signature = overload.op->signature;
  const std::span<PyObject*> given = items_of(args);
  const size_t last = signature.positional - 1;
  if (given.size() > last + 1 && !(signature.parameters[last].kinds & kVariadic)) return false;
  std::copy_n(given.begin(), std::min(given.size(), last + 1), arguments.objects);
  if (given.size() > last + 1) {
    arguments.made[last] = checked(PyTuple_GetSlice(args, last, given.size()));
    arguments.objects[last] = arguments.made[last].ptr();
  }
  if (route.swapped) {
    if (given.size() < 2) return false;
    std::swap(arguments.objects[0], arguments.objects[1]);
  }

  arguments.in_place = route.in_place;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; kwargs && PyDict_Next(kwargs, &position, &key, &value);) {
    int index = PyUnicode_Check(key) ? index_of_keyword(overload.keywords, key) : -1;
    if (index < 0 && match_common_keyword(key, value, arguments)) continue;
    if (index < 0) index = index_of_numpy_keyword(signature, key);
    if (index < 0 || arguments.objects[index]) return false;
    arguments.objects[index] = value;
  }
  for (size_t i = 0; i < signature.parameters.size(); ++i) {
    const Parameter& parameter = signature.parameters[i];
    PyObject*& object = arguments.objects[i];
    if (object && parameter.kinds & kTensors && PyList_Check(object)) {
      // Another thread could drop a tensor from the list while the kernel reads it.
      object = (arguments.made[i] = checked(PyList_AsTuple(object))).ptr();
    }
    if (object ? !accepts(parameter.kinds, object) : !parameter.fallback) return false;
  }
  if (arguments.in_place) arguments.destination = arguments.objects[0];
  return !arguments.destination || is_tensor(arguments.destination);
}

FallbackReason Converter::convert(const Arguments& arguments, Call& call) {
  const std::vector<Parameter>& parameters = op_.signature.parameters;
  call.count = parameters.size();
  for (int i = 0; i < call.count; ++i) {
    if (parameters[i].kinds & kGenerator) {
      const auto generator =
          borrow_generator(arguments.objects[i] ? arguments.objects[i] : Py_None);
      if (!generator) return "the generator is not one that the kernels know";
      call.values[i] = *generator;
    } else if (!arguments.objects[i]) {
      call.values[i] = *parameters[i].fallback;
    } else if (const FallbackReason reason =
                   convert(arguments.objects[i], parameters[i].kinds, call.values[i])) {
      return reason;
    }
    if (const Dims* sizes = call.get_if<Dims>(i);
        sizes && !(parameters[i].kinds & (kGaps | kReals)))
      elements += sizes->product();
  }
  call.in_place = arguments.in_place;
  if (call.in_place) {
    call.destination = call.tensor(0);
  } else if (arguments.destination) {
    if (const FallbackReason reason = convert(arguments.destination, call.destination))
      return reason;
  }
  if (!all_float_) {
    const int index = index_in(torch.dtypes, call_without_arguments(torch.default_dtype).ptr());
    if (index < 0) return "no kernel for the default dtype";
    call.default_float = DType(index);
  }
  return nullptr;
}

FallbackReason Converter::convert(PyObject* object, unsigned kinds, Value& value) {
  int overflow = 0;
  const auto integer = [&](PyObject* item) -> int64_t {
    int beyond;
    const int64_t result = PyLong_AsLongLongAndOverflow(item, &beyond);
    overflow |= beyond;
    return result;
  };
  asks_for_host |= kinds & kDevice && PyUnicode_Check(object);
  if (object == Py_None || kinds & kDevice) return nullptr;
  if (PyBool_Check(object)) {
    value = Scalar(object == Py_True);
  } else if (is_tensor(object)) {
    return convert(object, value.emplace<Tensor>());
  } else if (PyFloat_Check(object)) {
    value = Scalar(PyFloat_AS_DOUBLE(object));
  } else if (is_int(object)) {
    value = kinds & kInts ? Value(Dims{integer(object)}) : Value(Scalar(integer(object)));
  } else if (kinds & kTensors) {
    auto& tensors = value.emplace<std::vector<Tensor>>(items_of(object).size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (const FallbackReason reason = convert(items_of(object)[i], tensors[i])) return reason;
    }
  } else if (kinds & kReals) {
    Dims& reals = value.emplace<Dims>();
    for (PyObject* item : items_of(object))
      reals.push_back(pack_real(PyFloat_Check(item) ? PyFloat_AS_DOUBLE(item) : integer(item)));
  } else if (is_sequence(object)) {
    Dims& dims = value.emplace<Dims>();
    for (PyObject* item : items_of(object)) dims.push_back(item == Py_None ? kGap : integer(item));
  } else if (kinds & kText) {
    value = std::string_view(static_cast<const char*>(PyUnicode_DATA(object)),
                             PyUnicode_GET_LENGTH(object));
  } else if (kinds & kDType) {
    value = DType(index_in(torch.dtypes, object));
  } else {
    value = MemoryFormat(index_in(torch.memory_formats, object));
  }
  return overflow ? "an integer needs more than 64 bits" : nullptr;
}

FallbackReason Converter::convert(PyObject* object, Tensor& tensor) {
  if (const FallbackReason reason = borrow_tensor(object, tensor, true)) return reason;
  if (!(op_.dtypes & only(tensor.dtype()))) return "no kernel for this dtype";
  elements += tensor.numel();
  placement.add(tensor.device());
  any_array_on_host |= tensor.rank() > 0 && tensor.device().memory() == MemoryKind::Host;
  all_float_ &= is_float(tensor.dtype());
  if (watch_gradients_ && !needs_gradient && is_float(tensor.dtype()))
    needs_gradient = requires_grad(object);
  return nullptr;
}

}  // namespace rt::bindings
