#include "bindings/exchange.h"

#include "bindings/stand_in.h"
#include "core/mapped_memory.h"
#include "core/registry.h"

namespace rt::bindings {
namespace {

constexpr dlpack::DataType to_dlpack(DType dtype) {
  const dlpack::TypeCode code = dtype == DType::Bool       ? dlpack::kBool
                                : dtype == DType::UInt8    ? dlpack::kUInt
                                : dtype == DType::BFloat16 ? dlpack::kBFloat
                                : is_float(dtype)          ? dlpack::kFloat
                                                           : dlpack::kInt;
  return {code, static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

constexpr auto kDLPackTypes = [] {
  std::array<dlpack::DataType, kDTypeCount> types{};
  for (int i = 0; i < kDTypeCount; ++i) types[i] = to_dlpack(DType(i));
  return types;
}();

void set_type(PyObject* object, PyTypeObject* type) {
  PyTypeObject* previous = Py_TYPE(object);
  Py_INCREF(type);
  Py_SET_TYPE(object, type);
  Py_DECREF(previous);
}

// Deleted by torch: on any thread, without the GIL, perhaps after the interpreter has gone.
struct Export {
  dlpack::ManagedTensor managed;
  std::shared_ptr<Buffer> buffer;
  Dims shape, strides;
};

nb::object export_to_torch(const Tensor& tensor) {
  auto* owner = new Export{{}, tensor.buffer(), tensor.shape(), tensor.strides()};
  owner->managed = {
      dlpack::kVersion,
      owner,
      [](dlpack::ManagedTensor* managed) { delete static_cast<Export*>(managed->owner); },
      0,
      {tensor.bytes(), tensor.device().dlpack(), tensor.rank(), to_dlpack(tensor.dtype()),
       owner->shape.begin(), owner->strides.begin(), 0}};
  void* object = nullptr;
  if (torch.exchange->import_managed(&owner->managed, &object) != 0) {
    delete owner;  // A failed import does not call the deleter.
    throw nb::python_error();
  }
  return nb::steal(static_cast<PyObject*>(object));
}

// Null if it has none, as a sparse tensor or a function transform's wrapper.
void* storage_address(PyObject* object) {
  const DisableTorchFunction off;
  try {
    return PyLong_AsVoidPtr(nb::handle(object).attr("untyped_storage")().attr("data_ptr")().ptr());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return nullptr;
  }
}

// As export_from_torch, but sure to fill in only the device, and an address that lies in the
// storage. So it also finds tensors of the dtypes that DLPack lacks, such as bcomplex32.
bool locate(PyObject* object, dlpack::Tensor& place, bool also_discrete) {
  if (export_from_torch(object, place, also_discrete)) return true;
  if (!is_ordinary_tensor(object)) return false;
  const DisableTorchFunction off;
  const nb::handle tensor = object;
  const auto is = [&](const char* name) { return is_true(nb::getattr(tensor, name)); };
  const bool on_host = is("is_cpu");
  if (!(on_host || (also_discrete && is("is_cuda"))) || is("is_quantized") || is("is_nested")) {
    return false;
  }
  place.device = {dlpack::kCpu, 0};
  if (!on_host) place.device = {dlpack::kCuda, nb::cast<int>(tensor.attr("get_device")())};
  place.data = storage_address(object);
  return place.data && (on_host || find_discrete_device(place.device));
}

}  // namespace

bool export_from_torch(PyObject* object, dlpack::Tensor& exported, bool also_discrete) {
  if (torch.exchange->export_borrowed(object, &exported) != 0) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();  // Ctrl-C
    PyErr_Clear();
    return false;
  }
  return exported.device.type == dlpack::kCpu ||
         (also_discrete && find_discrete_device(exported.device));
}

void prefetch_tensors(std::span<PyObject* const> objects) {
  for (PyObject* object : objects) __builtin_prefetch(object);
  for (PyObject* object : objects) {
    if (!is_tensor(object)) continue;
    // A guess, which costs nothing if wrong: torch's object starts with its tensor's address.
    const auto tensor = *reinterpret_cast<const uintptr_t*>(object + 1);
    for (int line = 0; line < 4; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(tensor + 64 * line));
    }
  }
}

Device* accelerator_holding(PyObject* object, const dlpack::Tensor& exported) {
  if (exported.device.type != dlpack::kCpu) return find_discrete_device(exported.device);
  if (stand_in) [[unlikely]] {
    Device* const mapped = mapped_device_at(exported.data);
    return mapped ? mapped : stand_in;
  }
  if (!MappedMemory::in_use()) return nullptr;
  // An empty tensor exports a null address, but its storage still has one.
  void* const address = exported.data ? exported.data : storage_address(object);
  return address ? MappedMemory::device_at(address) : nullptr;
}

Device* mapped_device_of(PyObject* object) {
  dlpack::Tensor exported;
  const bool may_be_mapped = MappedMemory::in_use() && is_tensor(object);
  if (!may_be_mapped || !locate(object, exported, false)) return nullptr;
  Device* const device = accelerator_holding(object, exported);
  return device == stand_in ? nullptr : device;
}

Device* accelerator_holding(PyObject* tensor) {
  dlpack::Tensor exported;
  return locate(tensor, exported, true) ? accelerator_holding(tensor, exported) : nullptr;
}

FallbackReason borrow_tensor(PyObject* object, Tensor& view, bool also_discrete) {
  if (!is_ordinary_tensor(object)) return "an operand is another tensor subclass";
  dlpack::Tensor exported;
  if (!export_from_torch(object, exported, also_discrete))
    return "an operand is not a strided tensor on one of our devices";
  if (ask(torch.is_neg, object)) return "an operand is lazily negated";
  return borrow_exported(object, exported, view);
}

FallbackReason borrow_exported(PyObject* object, const dlpack::Tensor& exported, Tensor& view) {
  if (exported.rank > kMaxRank) return "more than 8 dimensions";
  int index = kDTypeCount - 1;
  while (index >= 0 && kDLPackTypes[index] != exported.dtype) --index;
  if (index < 0) return "no kernel for this dtype";

  const Dims shape(exported.shape, exported.shape + exported.rank);
  const uintptr_t address = reinterpret_cast<uintptr_t>(exported.data) + exported.byte_offset;
  // The export succeeds for freed and fake storage, with an address that is only an offset.
  constexpr uintptr_t kLowestAddress = 1 << 16;
  if (address < kLowestAddress && shape.product() > 0) return "an operand has no memory";
  if (address % size_of(DType(index)) != 0) return "an operand is misaligned";
  Device* const device = accelerator_holding(object, exported);
  view = Tensor::borrow(device ? *device : host_device(), reinterpret_cast<void*>(address), shape,
                        Dims(exported.strides, exported.strides + exported.rank), DType(index));
  return nullptr;
}

nb::object to_tuple(const Dims& dims) {
  nb::object tuple = checked(PyTuple_New(dims.size()));
  for (int i = 0; i < dims.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, checked(PyLong_FromLongLong(dims[i])).release().ptr());
  }
  return tuple;
}

nb::object to_python(const Tensor& tensor, PyTypeObject* type) {
  using nb::literals::operator""_a;
  // An empty tensor is often an `out=` that torch must grow, which it cannot do to an export.
  // But only an export's address tells that it is in mapped memory.
  nb::object object = tensor.numel() > 0 || tensor.device().memory() == MemoryKind::Mapped
                          ? export_to_torch(tensor)
                          : nb::handle(torch.empty_strided)(
                                to_tuple(tensor.shape()), to_tuple(tensor.strides()),
                                "dtype"_a = nb::handle(torch.dtypes[int(tensor.dtype())]),
                                "device"_a = nb::handle(torch.cpu_device));
  if (Py_TYPE(object.ptr()) == torch.tensor_type) set_type(object.ptr(), type);
  return object;
}

void wrap(PyObject* object, PyTypeObject* type) {
  dlpack::Tensor exported;
  if (Py_TYPE(object) == torch.tensor_type && locate(object, exported, true))
    set_type(object, type);
}

}  // namespace rt::bindings
