#include "bindings/placement.h"

#include "bindings/containers.h"
#include "bindings/devices.h"

namespace rt::bindings {
namespace {

bool names_accelerator(PyObject* text) {
  if (!PyUnicode_IS_ASCII(text)) return false;
  const std::string_view kind = kind_of(static_cast<const char*>(PyUnicode_DATA(text)));
  const auto is_of_kind = [&](const Device* device) {
    return device->memory() != MemoryKind::Host && kind_of(device->name()) == kind;
  };
  return std::ranges::any_of(registered_devices(), is_of_kind) ||
         std::ranges::count(registered_drivers(), kind, &Driver::kind) > 0;
}

// Null for the host's, and for a tensor that is on none of our devices.
Device* device_of(PyObject* object) {
  if (is_ordinary_tensor(object)) return accelerator_holding(object);
  // Torch itself places another library's subclass, unless it cannot tell where the memory is.
  if (!PyObject_TypeCheck(object, torch.remote_type)) return mapped_device_of(object);
  // A subclass without memory of its own, such as a quantized weight, overrides the property.
  static PyObject* const attribute = PyUnicode_InternFromString("remote_device");
  const auto of = [](auto* owner) {
    return checked(PyObject_GetAttr(reinterpret_cast<PyObject*>(owner), attribute));
  };
  if (of(Py_TYPE(object)).is(of(torch.remote_type))) return accelerator_holding(object);
  return find_named(nb::str(of(object)).c_str());
}

}  // namespace

Placement Placement::among(std::span<PyObject* const> objects) {
  Placement placement;
  for (PyObject* object : objects) {
    if (Device* device = device_of(object)) placement.add(*device);
  }
  return placement;
}

std::vector<Device*> Placement::devices() const {
  std::vector<Device*> all = others_;
  if (first_) all.insert(all.begin(), first_);
  return all;
}

FallbackReason Placement::place(const ops::Op& op, ops::Call& call) {
  constexpr FallbackReason kApart = "the operands are on different devices";
  if (!others_.empty()) return kApart;
  Device& chosen = device();
  if (const FallbackReason reason = op.support_on(chosen, call).reason) return reason;
  if (call.destination.defined() && &call.destination.device() != &chosen) {
    return "the output is on the host";
  }
  bool apart = false;
  for_each_tensor(call, [&](Tensor& tensor) {
    if (&tensor.device() == &chosen) return;
    apart = chosen.memory() != MemoryKind::Mapped;
    if (apart) return;
    bytes_from_host_ += tensor.distinct_bytes();
    tensor = tensor.seen_by(chosen);
  });
  return apart ? kApart : nullptr;
}

bool involves_accelerator(PyObject* arguments) {
  return any_leaf(arguments, [](PyObject* leaf) {
    return PyUnicode_Check(leaf) ? names_accelerator(leaf) : mapped_device_of(leaf) != nullptr;
  });
}

}  // namespace rt::bindings
