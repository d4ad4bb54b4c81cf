#include "bindings/graph_memory.h"

namespace rt::bindings {
namespace {

// Torch may need a larger tensor's memory for another size, and its kernel outlasts an allocation.
constexpr int64_t kLargestSpare = 1 << 20;
constexpr size_t kMostSpares = 16;

}  // namespace

struct StepMemory::Release {
  StepMemory& memory;
  TorchAllocations::Allocation allocation;
  bool is_exposed = false;

  void operator()(void*) {
    TorchAllocations::Allocation dead = std::move(allocation);
    if (is_exposed || dead.tensor.distinct_bytes() > kLargestSpare) return;
    if (memory.spares_.size() == kMostSpares) memory.spares_.erase(memory.spares_.begin());
    memory.spares_.push_back(std::move(dead));
  }
};

void StepMemory::begin_step() { scope_.emplace().spares = &spares_; }

void StepMemory::end_step(graph::Slot& result) {
  const auto* tensor = std::get_if<Tensor>(&result.value);
  const auto* several = std::get_if<std::vector<Tensor>>(&result.value);
  if (TorchAllocations::Allocation* made = tensor ? scope_->holding(*tensor) : nullptr) {
    result.is_view =
        made->tensor.shape() != tensor->shape() || made->tensor.strides() != tensor->strides();
    PyObject* const object = made->object.ptr();
    result.object = std::shared_ptr<void>(object, Release{*this, std::move(*made)});
  } else if (several && !several->empty() && scope_->holding(several->front())) {
    // A slot has one object for its views to lie in, so Python picks among these.
    nb::list items;
    for (const Tensor& item : *several) items.append(scope_->to_python(item));
    result.object = {nb::tuple(items).release().ptr(), Py_DecRef};
    result.is_view = false;
    result.opaque = true;
  }
  scope_.reset();
}

void StepMemory::expose(const graph::Slot& slot) {
  if (Release* release = std::get_deleter<Release>(slot.object)) release->is_exposed = true;
}

std::shared_ptr<std::byte> allocate_in_torch(Device& device, int64_t bytes) {
  using SetError = void (*)(void* context, const char* kind, const char* message);
  using Allocate = int (*)(dlpack::Tensor*, dlpack::ManagedTensor**, void* context, SetError);
  dlpack::Tensor wanted{nullptr, device.dlpack(), 1, {dlpack::kUInt, 8, 1}, &bytes, nullptr, 0};
  dlpack::ManagedTensor* made = nullptr;
  std::string error;
  const SetError note = [](void* text, const char*, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (reinterpret_cast<Allocate>(torch.exchange->allocate)(&wanted, &made, &error, note) != 0) {
    throw OutOfMemory(error);
  }
  return {static_cast<std::byte*>(made->tensor.data) + made->tensor.byte_offset,
          [made](std::byte*) { made->deleter(made); }};
}

}  // namespace rt::bindings
