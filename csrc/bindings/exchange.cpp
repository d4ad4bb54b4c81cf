#include "bindings/exchange.h"

#include "bindings/gpu.h"
#include "cpu/device.h"
#include "npu/device.h"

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

bool export_tensor(PyObject* object, dlpack::Tensor& exported, bool also_on_gpu = false) {
  if (torch.exchange->export_borrowed(object, &exported) != 0) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();  // Ctrl-C
    PyErr_Clear();
    return false;
  }
  return exported.device.type == dlpack::kCpu ||
         (also_on_gpu && exported.device.type == dlpack::kCuda && gpu_numbered(exported.device.id));
}

// An empty tensor exports a null address, but its storage still has one.
Device* npu_holding(PyObject* object, const dlpack::Tensor& exported) {
  if (npu::Arena::bytes_in_use() == 0) return nullptr;
  if (exported.data) return npu::device_holding(exported.data);
  const DispatchOff off;
  try {
    const nb::object address = nb::handle(object).attr("untyped_storage")().attr("data_ptr")();
    return npu::device_holding(PyLong_AsVoidPtr(address.ptr()));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return nullptr;  // A function transform's wrapper has no storage.
  }
}

void set_type(PyObject* object, PyTypeObject* type) {
  PyTypeObject* previous = Py_TYPE(object);
  Py_INCREF(type);
  Py_SET_TYPE(object, type);
  Py_DECREF(previous);
}

// Deleted by torch: on any thread, without the GIL, perhaps after the interpreter has gone.
struct Loan {
  dlpack::ManagedTensor managed;
  std::shared_ptr<Buffer> buffer;
  Dims shape, strides;
};

nb::object lend(const Tensor& tensor) {
  const int gpu = ordinal_of(tensor.device());
  auto* loan = new Loan{{}, tensor.buffer(), tensor.shape(), tensor.strides()};
  loan->managed = {
      dlpack::kVersion,
      loan,
      [](dlpack::ManagedTensor* managed) { delete static_cast<Loan*>(managed->owner); },
      0,
      {tensor.bytes(),
       gpu < 0 ? dlpack::Device{dlpack::kCpu, 0} : dlpack::Device{dlpack::kCuda, gpu},
       tensor.rank(), to_dlpack(tensor.dtype()), loan->shape.begin(), loan->strides.begin(), 0}};
  void* object = nullptr;
  if (torch.exchange->import_managed(&loan->managed, &object) != 0) {
    delete loan;  // A failed import does not call the deleter.
    throw nb::python_error();
  }
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace

Device* npu_holding(PyObject* object) {
  dlpack::Tensor exported;
  const bool may_be_there = npu::Arena::bytes_in_use() > 0 && is_tensor(object);
  return may_be_there && export_tensor(object, exported) ? npu_holding(object, exported) : nullptr;
}

Refusal borrow_tensor(PyObject* object, Tensor& view, bool also_on_gpu) {
  if (!is_ordinary_tensor(object)) return "an operand is another tensor subclass";
  dlpack::Tensor exported;
  if (!export_tensor(object, exported, also_on_gpu))
    return "an operand is not a strided tensor on one of our devices";
  if (exported.rank > kMaxRank) return "more than 8 dimensions";
  int index = kDTypeCount - 1;
  while (index >= 0 && kDLPackTypes[index] != exported.dtype) --index;
  if (index < 0) return "no kernel for this dtype";
  if (ask(torch.is_neg, object)) return "an operand is lazily negated";

  const Dims shape(exported.shape, exported.shape + exported.rank);
  const uintptr_t address = reinterpret_cast<uintptr_t>(exported.data) + exported.byte_offset;
  // The export succeeds for freed and fake storage, with an address that is only an offset.
  constexpr uintptr_t kLowestAddress = 1 << 16;
  if (address < kLowestAddress && shape.product() > 0) return "an operand has no memory";
  if (address % size_of(DType(index)) != 0) return "an operand is misaligned";
  Device* const device = exported.device.type == dlpack::kCuda ? gpu_numbered(exported.device.id)
                                                               : npu_holding(object, exported);
  view = Tensor::borrow(device ? *device : cpu::device(), reinterpret_cast<void*>(address), shape,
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

nb::object to_python(const Tensor& tensor) {
  using nb::literals::operator""_a;
  // An empty tensor is often an `out=` that torch must grow, which it cannot do to a loan.
  // But only a loan's address tells that it is on an NPU.
  nb::object object = tensor.numel() > 0 || npu::is_npu(tensor.device())
                          ? lend(tensor)
                          : nb::handle(torch.empty_strided)(
                                to_tuple(tensor.shape()), to_tuple(tensor.strides()),
                                "dtype"_a = nb::handle(torch.dtypes[int(tensor.dtype())]),
                                "device"_a = nb::handle(torch.cpu_device));
  if (Py_TYPE(object.ptr()) == torch.tensor_type) set_type(object.ptr(), torch.remote_type);
  return object;
}

void adopt(PyObject* object, PyTypeObject* type) {
  dlpack::Tensor exported;
  if (Py_TYPE(object) == torch.tensor_type && export_tensor(object, exported, true))
    set_type(object, type);
}

}  // namespace rt::bindings
