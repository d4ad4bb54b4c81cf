#pragma once

#include <vector>

#include "bindings/exchange.h"

namespace rt::bindings {

// While it lives, the calling thread's new tensors on a discrete device come from torch's
// allocator: graph capture and `record_stream` protect no other memory. The thread must keep the
// GIL.
class TorchAllocations {
 public:
  TorchAllocations();
  ~TorchAllocations();
  TorchAllocations(const TorchAllocations&) = delete;

  // The RemoteTensor for one that was made in this scope.
  nb::object to_python(const Tensor& tensor) const;

  // For Device::allocate_externally. Null outside any such scope.
  static void* allocate(Device& device, const Dims& shape, const Dims& strides, DType dtype);

 private:
  struct Allocation {
    nb::object object;
    Tensor tensor;
  };
  std::vector<Allocation> allocations_;
  TorchAllocations* const outer_;
};

}  // namespace rt::bindings
