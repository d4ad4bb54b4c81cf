// Reads Python's objects without running their code, and compares them with what a trace saw.
// remotetensor/graph/state/ decides what is read.
#include "bindings/guards.h"

#include <nanobind/stl/vector.h>

#include <bit>
#include <bitset>

#include "bindings/dict_versions.h"
#include "bindings/growing.h"

namespace rt::bindings {
namespace {

enum class Reading {
  Attributes,  // Its type, and its instance dictionary or None.
  Items,       // A dictionary's keys and values, in turn.
  Elements,    // Of a list or a tuple.
  Members,     // Of a set.
  Entry,       // A dictionary's value for the argument, if it has one.
  Layout,      // A tensor's, as bytes. With a true argument, its address too.
  Cell,        // Its contents, if it has any.
  Function,    // Its code, its two names, and its two kinds of defaults or None.
  Call,        // The tuple that the argument gives for it.
};

constexpr int kConstant = -1;

// Identical, or immutable and alike in every way that Python code could tell but identity.
bool same_value(PyObject* a, PyObject* b) {
  if (a == b) return true;
  PyTypeObject* const type = Py_TYPE(a);
  if (type != Py_TYPE(b)) return false;
  if (type == &PyFloat_Type) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  }
  const bool is_plain = type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBytes_Type ||
                        type == torch.device_type;
  return is_plain && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

// The number of words is zero if it is no strided tensor on one of our devices.
struct Layout {
  static constexpr int kKindWords = 3;
  int64_t words[kKindWords + 2 * kMaxRank + 1];
  int count = 0;

  Layout(PyObject* object, bool with_address) {
    dlpack::Tensor tensor;
    const bool grows = is_growing(object);
    if (!(grows || is_ordinary_tensor(object)) || !export_from_torch(object, tensor, true)) return;
    if (tensor.rank > kMaxRank) return;
    words[count++] = std::bit_cast<int32_t>(tensor.dtype);
    words[count++] = reinterpret_cast<intptr_t>(accelerator_holding(object, tensor));
    words[count++] = tensor.rank;
    for (int i = 0; i < tensor.rank; ++i) words[count++] = tensor.shape[i];
    for (int i = 0; i < tensor.rank; ++i) words[count++] = tensor.strides[i];
    // Any code that looked at it would find it contiguous.
    for (int64_t i = 1, stride = 1; grows && i <= tensor.rank; ++i) {
      words[count - i] = std::exchange(stride, stride * tensor.shape[tensor.rank - i]);
    }
    if (with_address) words[count++] = reinterpret_cast<intptr_t>(tensor.data) + tensor.byte_offset;
  }
  std::string_view bytes(int first_words) const {
    return {reinterpret_cast<const char*>(words), sizeof(int64_t) * first_words};
  }
};

bool keeps_its_own_order(PyObject* dict) {
  return PyDict_GET_SIZE(dict) > 1 && PyODict_Check(dict);
}

// Stops at the first value that `visit` rejects. An object of the wrong kind is rejected too.
template <class Visit>
bool read(Reading reading, PyObject* object, PyObject* argument, const Visit& visit) {
  const auto visit_all = [&](PyObject* all) { return std::ranges::all_of(items_of(all), visit); };
  switch (reading) {
    case Reading::Attributes: {
      // A graph takes these alike, and gives one where it was given another.
      const bool is_ours = Py_TYPE(object) == torch.remote_type || is_growing(object);
      PyTypeObject* type = is_ours ? torch.tensor_type : Py_TYPE(object);
      if (!visit(reinterpret_cast<PyObject*>(type))) return false;
      if (type->tp_dictoffset == 0 || PyType_Check(object)) return visit(Py_None);
      return visit(checked(PyObject_GenericGetDict(object, nullptr)).ptr());
    }
    case Reading::Items: {
      if (!PyDict_Check(object)) return false;
      if (keeps_its_own_order(object)) {
        const nb::object keys = checked(PyODict_Type.tp_iter(object));
        for (nb::handle key : nb::borrow<nb::iterable>(keys)) {
          PyObject* const value = PyDict_GetItem(object, key.ptr());
          if (!value || !visit(key.ptr()) || !visit(value)) return false;
        }
        return true;
      }
      PyObject *key, *value;
      for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
        if (!visit(key) || !visit(value)) return false;
      }
      return true;
    }
    case Reading::Elements: return is_sequence(object) && visit_all(object);
    case Reading::Members: {
      if (!PySet_Check(object)) return false;
      const nb::object members = checked(PySet_Type.tp_iter(object));
      return visit_all(checked(PySequence_Tuple(members.ptr())).ptr());
    }
    case Reading::Entry: {
      PyObject* const value = PyDict_GetItem(object, argument);
      return !value || visit(value);
    }
    case Reading::Layout: {
      const Layout layout(object, argument == Py_True);
      const std::string_view bytes = layout.bytes(layout.count);
      return visit(nb::bytes(bytes.data(), bytes.size()).ptr());
    }
    case Reading::Cell:
      return PyCell_Check(object) && (!PyCell_GET(object) || visit(PyCell_GET(object)));
    case Reading::Function: {
      if (!PyFunction_Check(object)) return false;
      const auto or_none = [](PyObject* value) { return value ? value : Py_None; };
      const auto* function = reinterpret_cast<PyFunctionObject*>(object);
      return visit(function->func_code) && visit(function->func_name) &&
             visit(function->func_qualname) && visit(or_none(PyFunction_GET_DEFAULTS(object))) &&
             visit(or_none(PyFunction_GET_KW_DEFAULTS(object)));
    }
    case Reading::Call:
      const nb::object values = checked(PyObject_CallOneArg(argument, object));
      return is_sequence(values.ptr()) && visit_all(values.ptr());
  }
  return false;
}

// One reading, and what it must give. Its owner keeps all of these objects alive.
struct Guard {
  Reading reading;
  int subject;  // A variable, or kConstant for `object`.
  PyObject *object, *argument;
  std::span<PyObject*> expected;
  std::vector<int> variables;  // Empty, or for each expected value a variable that stands for it.

  // `given` is (reading, object, argument, expected, subject, variables).
  explicit Guard(nb::handle given)
      : reading(nb::cast<Reading>(given[0])),
        subject(nb::cast<int>(given[4])),
        object(given[1].ptr()),
        argument(given[2].ptr()),
        expected(items_of(nb::cast<nb::tuple>(given[3]).ptr())),
        variables(nb::cast<std::vector<int>>(given[5])) {}

  template <class Bind>
  bool matches(PyObject* actual, const Bind& bind) const {
    size_t count = 0;
    const auto compare = [&](PyObject* value) {
      if (count == expected.size()) return false;
      const size_t index = count++;
      const bool is_constant = variables.empty() || variables[index] == kConstant;
      return is_constant ? same_value(value, expected[index]) : bind(variables[index], value);
    };
    return read(reading, actual, argument, compare) && count == expected.size();
  }

  bool holds() const {
    if (reading == Reading::Layout) {  // A model has hundreds: spare them making bytes.
      const Layout layout(object, argument == Py_True);
      const std::string_view wanted(PyBytes_AS_STRING(expected[0]), PyBytes_GET_SIZE(expected[0]));
      return layout.bytes(layout.count) == wanted;
    }
    return matches(object, [](int, PyObject*) { return false; });
  }

  // Words of memory that cannot all stay the same if its reading changes. None if there are no
  // such.
  std::vector<const void*> telltales() const {
    switch (reading) {
      case Reading::Attributes:
        if (expected[1] == Py_None) return {&object->ob_type};
        return {&object->ob_type, _PyObject_GetDictPtr(object)};
      case Reading::Members:
        if (!expected.empty()) return {};
        return {&reinterpret_cast<PySetObject*>(object)->used};
      case Reading::Cell: return {&reinterpret_cast<PyCellObject*>(object)->ob_ref};
      case Reading::Function: {
        const auto* function = reinterpret_cast<PyFunctionObject*>(object);
        return {&function->func_code, &function->func_name, &function->func_qualname,
                &function->func_defaults, &function->func_kwdefaults};
      }
      case Reading::Items:
        if (expected.empty()) return {&reinterpret_cast<PyDictObject*>(object)->ma_used};
        if (expected.size() > 2 && PyODict_Check(object)) return {};
        [[fallthrough]];
      case Reading::Entry:
        if (const void* version = version_word(object)) return {version};
        return {};
      default: return {};
    }
  }
};

// Guards on objects that are the same ones in every call.
class ConstantGuards {
 public:
  explicit ConstantGuards(const nb::list& given) {
    std::vector<std::pair<const void*, uint32_t>> places;
    for (nb::handle each : given) {
      const Guard guard(each);
      const std::vector<const void*> telltales = guard.telltales();
      (telltales.empty() ? others_ : watched_).push_back(guard);
      if (guard.reading == Reading::Layout) tensors_.push_back(guard.object);
      for (const void* at : telltales) places.emplace_back(at, watched_.size() - 1);
    }
    std::ranges::sort(places);  // A page at a time, for the TLB and the prefetcher.
    for (const auto& [at, guard] : places) {
      // Not the value that it has, so that the first call makes every comparison.
      words_.push_back({at, ~Word{at, 0}.now()});
      guard_of_word_.push_back(guard);
    }
  }

  bool hold() {
    if (last_failed_ && !last_failed_->holds()) return false;
    last_failed_ = nullptr;
    // The weights have pushed all this out of the cache, so ask for much of it at once.
    for (const Guard& guard : others_) __builtin_prefetch(guard.object);
    for (size_t i = 0; i < words_.size(); ++i) {
      __builtin_prefetch(words_[std::min(i + kAhead, words_.size() - 1)].at);
      const uintptr_t now = words_[i].now();
      if (now == words_[i].seen) [[likely]]
        continue;
      if (!passes(watched_[guard_of_word_[i]])) return false;
      words_[i].seen = now;
    }
    for (const Guard& guard : others_) __builtin_prefetch(guard.expected.data());
    prefetch_tensors(tensors_);
    return std::ranges::all_of(others_, [this](const Guard& guard) { return passes(guard); });
  }

 private:
  static constexpr size_t kAhead = 32;

  struct Word {
    const void* at;
    uintptr_t seen;
    uintptr_t now() const { return *static_cast<const uintptr_t*>(at); }
  };

  bool passes(const Guard& guard) {
    const bool holds = guard.holds();
    if (!holds) last_failed_ = &guard;
    return holds;
  }

  std::vector<Word> words_;
  std::vector<uint32_t> guard_of_word_;  // Among `watched_`. Apart, as it is seldom read.
  std::vector<Guard> watched_, others_;
  std::vector<PyObject*> tensors_;
  const Guard* last_failed_ = nullptr;
};

// For looking up many objects that are seldom in it, while it is out of the cache: most take one
// read, which need not wait for the one before.
class ObjectSet {
 public:
  explicit ObjectSet(const nb::list& objects) {
    for (nb::handle each : objects) sorted_.push_back(each.ptr()), filter_.set(hash(each.ptr()));
    std::ranges::sort(sorted_);
  }

  bool contains(PyObject* object) const {
    return filter_[hash(object)] && std::ranges::binary_search(sorted_, object);
  }

 private:
  static constexpr int kHashBits = 17;

  static size_t hash(PyObject* object) {
    return reinterpret_cast<uintptr_t>(object) * 0x9e3779b97f4a7c15 >> (64 - kHashBits);
  }

  std::bitset<1 << kHashBits> filter_;
  std::vector<PyObject*> sorted_;
};

// Guards on objects that may be others in each call, if they are alike and alias alike.
class VariableGuards {
 public:
  VariableGuards(const nb::list& given, size_t count, const nb::list& constants)
      : count_(count), constants_(constants) {
    for (nb::handle each : given) guards_.emplace_back(each);
  }

  // Each variable's object, or None. The first is `root`.
  nb::object bind(nb::handle root) const {
    std::vector<nb::object> bound(count_, nb::none());
    std::vector<PyObject*> distinct;
    distinct.reserve(count_);
    for (const Guard& guard : guards_) {
      __builtin_prefetch(guard.expected.data());
      __builtin_prefetch(guard.variables.data());
    }
    const auto bind_one = [&](int variable, PyObject* value) {
      if (value == Py_None) return false;
      if (!bound[variable].is_none()) return same_value(bound[variable].ptr(), value);
      bound[variable] = nb::borrow(value);
      if (!PyTuple_Check(value) && !PyLong_CheckExact(value)) distinct.push_back(value);
      return true;
    };
    bind_one(0, root.ptr());
    for (const Guard& guard : guards_) {
      PyObject* const actual =
          guard.subject == kConstant ? guard.object : bound[guard.subject].ptr();
      if (!guard.matches(actual, bind_one)) return nb::none();
    }
    if (std::ranges::any_of(distinct, [this](PyObject* x) { return constants_.contains(x); })) {
      return nb::none();
    }
    std::ranges::sort(distinct);
    return std::ranges::adjacent_find(distinct) == distinct.end() ? nb::cast(bound) : nb::none();
  }

 private:
  size_t count_;
  std::vector<Guard> guards_;
  ObjectSet constants_;
};

// The tensors' dtypes, devices and ranks as bytes, and each one's sizes and strides in one list.
// An int among them goes in that list as it is.
nb::tuple input_layouts(const nb::list& tensors) {
  std::string kinds;
  nb::list numbers;
  prefetch_tensors(items_of(tensors.ptr()));
  for (nb::handle tensor : tensors) {
    if (PyLong_CheckExact(tensor.ptr())) {
      numbers.append(tensor);
      continue;
    }
    const Layout layout(tensor.ptr(), false);
    kinds += layout.count ? layout.bytes(Layout::kKindWords) : "?";
    for (int i = Layout::kKindWords; i < layout.count; ++i) numbers.append(layout.words[i]);
  }
  return nb::make_tuple(nb::bytes(kinds.data(), kinds.size()), numbers);
}

// A profiler that is written in C, as cProfile is, cannot be put back from Python.
nb::object call_without_profiler(const nb::callable& function) {
  struct Restore {
    Py_tracefunc hook = PyThreadState_Get()->c_profilefunc;
    nb::object state = nb::borrow(PyThreadState_Get()->c_profileobj);
    ~Restore() { PyEval_SetProfile(hook, state.ptr()); }
  } restore;
  PyEval_SetProfile(nullptr, nullptr);
  return call(function, nb::tuple().ptr());
}

}  // namespace

void define_guards(nb::module_& module) {
  nb::enum_<Reading>(module, "Reading")
      .value("ATTRIBUTES", Reading::Attributes)
      .value("ITEMS", Reading::Items)
      .value("ELEMENTS", Reading::Elements)
      .value("MEMBERS", Reading::Members)
      .value("ENTRY", Reading::Entry)
      .value("LAYOUT", Reading::Layout)
      .value("CELL", Reading::Cell)
      .value("FUNCTION", Reading::Function)
      .value("CALL", Reading::Call);
  module.def(
      "read_state",
      [](Reading reading, nb::handle object, nb::handle argument) {
        const DisableTorchFunction off;
        nb::list values;
        read(reading, object.ptr(), argument.ptr(), [&](PyObject* value) {
          values.append(nb::handle(value));
          return true;
        });
        return nb::tuple(values);
      },
      nb::arg(), nb::arg().none(), nb::arg().none());
  module.def(
      "same_value", [](nb::handle a, nb::handle b) { return same_value(a.ptr(), b.ptr()); },
      nb::arg().none(), nb::arg().none());
  nb::class_<ConstantGuards>(module, "ConstantGuards")
      .def(nb::init<const nb::list&>())
      .def("hold", [](ConstantGuards& guards) {
        const DisableTorchFunction off;
        return guards.hold();
      });
  nb::class_<VariableGuards>(module, "VariableGuards")
      .def(nb::init<const nb::list&, size_t, const nb::list&>())
      .def("bind", [](const VariableGuards& guards, nb::handle root) {
        const DisableTorchFunction off;
        return guards.bind(root);
      });
  module.def("input_layouts", input_layouts);
  module.def("call_without_profiler", call_without_profiler);
}

}  // namespace rt::bindings
