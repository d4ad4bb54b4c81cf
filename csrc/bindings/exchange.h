// Tensors cross between torch and the backend without a copy. Call these with torch functions
// disabled.
#pragma once

#include "bindings/torch.h"
#include "core/tensor.h"

namespace rt::bindings {

inline bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, torch.tensor_type); }

// Not another subclass, which may give operations a meaning of its own.
inline bool is_ordinary_tensor(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return type == torch.remote_type || type == torch.tensor_type || type == torch.parameter_type;
}

inline bool requires_grad(PyObject* tensor) {
  const descrgetfunc get = Py_TYPE(torch.requires_grad)->tp_descr_get;
  return is_true(checked(get(torch.requires_grad, tensor, nullptr)));
}

// False for a tensor that is not strided, or not on one of our devices.
bool export_from_torch(PyObject* object, dlpack::Tensor& exported, bool also_discrete = false);

// For objects that a model's weights have pushed out of the cache. It skips any but tensors.
void prefetch_tensors(std::span<PyObject* const> objects);

// Null for the host.
Device* accelerator_holding(PyObject* object, const dlpack::Tensor& exported);

// The device whose mapped memory holds a tensor's storage. Null for any other object.
Device* mapped_device_of(PyObject* object);

// The mapped or discrete device that holds a tensor's storage, or null.
Device* accelerator_holding(PyObject* tensor);

// A view of a torch tensor's memory, valid for as long as `object` keeps that memory.
// Only a caller that is ready for discrete memory gets it.
FallbackReason borrow_tensor(PyObject* object, Tensor& view, bool also_discrete = false);

// The part of that which follows the export.
FallbackReason borrow_exported(PyObject* object, const dlpack::Tensor& exported, Tensor& view);

nb::object to_tuple(const Dims& dims);

// A RemoteTensor that shares ownership of the tensor's buffer.
nb::object to_python(const Tensor& tensor, PyTypeObject* type = torch.remote_type);

// Turns a plain tensor into an instance of `type`, in place, unless it has no ordinary memory on
// one of our devices: a sparse or meta tensor, or a function transform's wrapper.
void wrap(PyObject* object, PyTypeObject* type);

}  // namespace rt::bindings
