#pragma once

#include <vector>

#include "bindings/exchange.h"

namespace rt::bindings {

// While it lives, the calling thread's new tensors on a discrete device come from torch's
// allocator: graph capture and `record_stream` protect no other memory. The thread must keep the
// GIL.
class TorchAllocations {
 public:
  struct Allocation {
    nb::object object;
    Tensor tensor;
  };

  TorchAllocations();
  ~TorchAllocations();
  TorchAllocations(const TorchAllocations&) = delete;

  // The RemoteTensor for one that was made in this scope.
  nb::object to_python(const Tensor& tensor) const;

  // The one of this scope's that a tensor lies in, or null.
  Allocation* holding(const Tensor& tensor);

  // For Device::allocate_externally. Null outside any such scope.
  static void* allocate(Device& device, const Dims& shape, const Dims& strides, DType dtype);

  // If set, one of these is taken in place of a new tensor of the same layout.
  std::vector<Allocation>* spares = nullptr;

 private:
  std::vector<Allocation> allocations_;
  TorchAllocations* const outer_;
};

// A plain tensor from torch's allocator for a discrete device.
nb::object empty_in_torch(Device& device, const Dims& shape, const Dims& strides, DType dtype);

void define_torch_allocations(nb::module_& module);

}  // namespace rt::bindings
