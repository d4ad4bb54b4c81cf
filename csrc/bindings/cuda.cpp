// GPUs, on torch's streams and with its allocator.
#include <nanobind/stl/string.h>

#include "bindings/devices.h"
#include "bindings/torch_allocations.h"
#include "cuda/device.h"
#include "cuda/pinned.h"

namespace rt::bindings {
namespace {

// Only for a GPU that torch has initialized.
Device* open(int ordinal) {
  static const int count = cuda::availability().devices;
  return ordinal >= 0 && ordinal < count ? &cuda::device(ordinal) : nullptr;
}

// It needs no GIL: torch fails only for a GPU that it has not initialized.
void* current_stream(int ordinal) {
  void* stream = nullptr;
  if (torch.exchange->current_stream(dlpack::kCuda, ordinal, &stream) != 0) {
    throw std::runtime_error("torch has no stream for this GPU");
  }
  return stream;
}

void* allocate(int ordinal, const Dims& shape, const Dims& strides, DType dtype) {
  return TorchAllocations::allocate(*find_discrete_device({dlpack::kCuda, ordinal}), shape, strides,
                                    dtype);
}

// False unless the two have one dense layout. Torch functions are disabled.
bool upload(nb::handle target, nb::handle source) {
  Tensor to, from;
  if (borrow_tensor(target.ptr(), to, true) || borrow_tensor(source.ptr(), from) ||
      to.device().memory() != MemoryKind::Discrete || to.dtype() != from.dtype() ||
      to.shape() != from.shape() || !to.is_dense() ||
      !strides_match(to.shape(), to.strides(), from.strides())) {
    return false;
  }
  const nb::gil_scoped_release released;
  to.device().copy_from_host(to.bytes(), from.bytes(), to.numel() * size_of(to.dtype()));
  return true;
}

nb::object pinned(int ordinal, int64_t bytes) {
  const DisableTorchFunction off;
  const std::shared_ptr<Buffer> buffer = cuda::pinned_buffer(ordinal, bytes);
  const Tensor tensor =
      Tensor::borrow(host_device(), buffer->data(), {bytes}, {1}, DType::UInt8).sharing(buffer);
  return to_python(tensor, torch.tensor_type);
}

}  // namespace

void define_cuda(nb::module_& module) {
  cuda::host = {current_stream, allocate};
  register_driver({"cuda", dlpack::kCuda, open, cuda::supports});
  module.def("cuda_architectures", cuda::architectures);
  module.def("cuda_availability", [] {
    const cuda::Availability found = cuda::availability();
    return nb::make_tuple(found.devices, found.reason);
  });
  module.def("upload", upload);
  module.def("pinned", pinned);
}

}  // namespace rt::bindings
