#include "bindings/placement.h"

#include "bindings/containers.h"
#include "cpu/device.h"
#include "npu/clock.h"

namespace rt::bindings {
namespace {

template <class Visit>
void for_each_tensor(ops::Call& call, const Visit& visit) {
  for (ops::Value& value : std::span(call.values, call.count)) {
    if (Tensor* tensor = std::get_if<Tensor>(&value)) visit(*tensor);
    if (auto* list = std::get_if<std::vector<Tensor>>(&value)) std::ranges::for_each(*list, visit);
  }
  if (call.destination.defined()) visit(call.destination);
}

bool names_accelerator(PyObject* text) {
  if (!PyUnicode_IS_ASCII(text)) return false;
  const std::string_view name = static_cast<const char*>(PyUnicode_DATA(text));
  return name.starts_with("npu") || name.starts_with("cuda");
}

}  // namespace

Refusal Placement::place(ops::Call& call) {
  Device* const host = device_ = &cpu::device();
  bool several = false;
  for_each_tensor(call, [&](const Tensor& tensor) {
    if (&tensor.device() == host) return;
    several |= device_ != host && device_ != &tensor.device();
    device_ = &tensor.device();
  });
  if (several) return "the operands are on different devices";
  if (call.destination.defined() && &call.destination.device() != device_) {
    return "the output is on the host";
  }
  for_each_tensor(call, [&](Tensor& tensor) {
    if (&tensor.device() == device_) return;
    bytes_from_host_ += tensor.distinct_bytes();
    tensor = tensor.seen_by(*device_);
  });
  return nullptr;
}

void Placement::record_transfers() const {
  npu::record_transfer(npu::Direction::ToDevice, bytes_from_host_);
}

bool involves_accelerator(PyObject* arguments) {
  return any_leaf(arguments, [](PyObject* leaf) {
    return PyUnicode_Check(leaf) ? names_accelerator(leaf) : npu_holding(leaf) != nullptr;
  });
}

}  // namespace rt::bindings
