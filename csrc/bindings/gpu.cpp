#include "bindings/gpu.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <utility>

#include "cuda/device.h"
#include "ops/gpu_offer.h"

namespace rt::bindings {
namespace {

// By ordinal, once used. The GIL guards them, and they are never released.
struct KnownGpu {
  Device* device = nullptr;
  PyObject* torch_device = nullptr;
};
auto& gpus = *new std::vector<KnownGpu>;

thread_local TorchAllocations* innermost = nullptr;

// It needs no GIL: torch fails only for a GPU that it has not initialized.
void* current_stream(int ordinal) {
  void* stream = nullptr;
  if (torch.exchange->current_stream(dlpack::kCuda, ordinal, &stream) != 0) {
    throw std::runtime_error("torch has no stream for this GPU");
  }
  return stream;
}

nb::object empty_in_torch(int ordinal, const Dims& shape, const Dims& strides, DType dtype) {
  static PyObject* const keywords =
      PyTuple_Pack(2, PyUnicode_InternFromString("dtype"), PyUnicode_InternFromString("device"));
  const nb::object sizes = to_tuple(shape), steps = to_tuple(strides);
  PyObject* const args[] = {sizes.ptr(), steps.ptr(), torch.dtypes[int(dtype)],
                            gpus[ordinal].torch_device};
  PyObject* made;
  const auto attempt = [&] { made = PyObject_Vectorcall(torch.empty_strided, args, 2, keywords); };
  park_if_ended(attempt);
  if (!made && PyErr_ExceptionMatches(torch.out_of_memory_error)) {
    PyErr_Clear();
    gpus[ordinal].device->empty_cache();  // Torch has emptied its own.
    park_if_ended(attempt);
  }
  return checked(made);
}

// False unless the two have one dense layout. Dispatch is off.
bool upload(nb::handle target, nb::handle source) {
  Tensor to, from;
  if (borrow_tensor(target.ptr(), to, true) || borrow_tensor(source.ptr(), from) ||
      ordinal_of(to.device()) < 0 || to.dtype() != from.dtype() || to.shape() != from.shape() ||
      !to.is_dense() || !strides_match(to.shape(), to.strides(), from.strides())) {
    return false;
  }
  const nb::gil_scoped_release released;
  to.device().copy_from_host(to.bytes(), from.bytes(), to.numel() * size_of(to.dtype()));
  return true;
}

}  // namespace

Device* gpu_numbered(int ordinal) {
  static const int count = cuda::availability().devices;
  if (ordinal < 0 || ordinal >= count) return nullptr;
  if (!gpus.empty() && gpus[ordinal].device) return gpus[ordinal].device;
  nb::object torch_device =
      nb::handle(reinterpret_cast<PyObject*>(torch.device_type))("cuda", ordinal);
  gpus.resize(count);
  gpus[ordinal] = {&cuda::device(ordinal), torch_device.release().ptr()};
  return gpus[ordinal].device;
}

int ordinal_of(const Device& device) {
  const auto found = std::ranges::find(gpus, &device, &KnownGpu::device);
  return found == gpus.end() ? -1 : found - gpus.begin();
}

bool any_gpu_is_in_use() { return !gpus.empty(); }

Refusal gpu_refusal(const ops::Op& op, const ops::Call& call) {
  if (const Refusal refusal = ops::gpu_refusal(op, call)) return refusal;
  // No operation that is offered takes a list of tensors.
  const Device* device = call.destination.defined() ? &call.destination.device() : nullptr;
  for (int i = 0; i < call.count; ++i) {
    const Tensor* tensor = call.get_if<Tensor>(i);
    if (!tensor) continue;
    if (device && device != &tensor->device()) return "the operands are on different devices";
    device = &tensor->device();
  }
  return nullptr;
}

TorchAllocations::TorchAllocations() : outer_(std::exchange(innermost, this)) {}
TorchAllocations::~TorchAllocations() { innermost = outer_; }

void* TorchAllocations::lend(int ordinal, const Dims& shape, const Dims& strides, DType dtype) {
  if (!innermost) return nullptr;
  Allocation made{empty_in_torch(ordinal, shape, strides, dtype), {}};
  if (const Refusal refusal = borrow_tensor(made.object.ptr(), made.tensor, true)) fail(refusal);
  return innermost->allocations_.emplace_back(std::move(made)).tensor.bytes();
}

nb::object TorchAllocations::to_python(const Tensor& tensor) const {
  for (const auto& [object, made] : allocations_) {
    if (made.bytes() != tensor.bytes()) continue;
    // In place, so that the result is not a view.
    if (made.shape() != tensor.shape() || made.strides() != tensor.strides()) {
      object.attr("as_strided_")(to_tuple(tensor.shape()), to_tuple(tensor.strides()));
    }
    adopt(object.ptr(), torch.remote_type);
    return object;
  }
  throw std::logic_error("a result on a GPU is not one of torch's tensors");
}

void define_gpus(nb::module_& module) {
  cuda::host = {current_stream, TorchAllocations::lend};
  module.def("cuda_architectures", cuda::architectures);
  module.def("cuda_availability", [] {
    const cuda::Availability found = cuda::availability();
    return nb::make_tuple(found.devices, found.obstacle);
  });
  module.def("is_offered_on_gpus", ops::is_offered_on_gpus);
  module.def("upload", upload);
}

}  // namespace rt::bindings
