#include "bindings/torch_allocations.h"

#include <unordered_map>
#include <utility>

#include "bindings/streams.h"

namespace rt::bindings {
namespace {

thread_local TorchAllocations* innermost = nullptr;

// The GIL guards these, and they are never released.
PyObject* on_out_of_memory = nullptr;

PyObject* torch_device_of(const Device& device) {
  if (device.dlpack().type == dlpack::kCpu) return torch.cpu_device;
  static auto& known = *new std::unordered_map<const Device*, PyObject*>;
  PyObject*& object = known[&device];
  const nb::handle make(reinterpret_cast<PyObject*>(torch.device_type));
  return object ? object : object = make(device.name().c_str()).release().ptr();
}

}  // namespace

nb::object empty_in_torch(Device& device, const Dims& shape, const Dims& strides, DType dtype) {
  static PyObject* const keywords =
      PyTuple_Pack(2, PyUnicode_InternFromString("dtype"), PyUnicode_InternFromString("device"));
  const nb::object sizes = to_tuple(shape), steps = to_tuple(strides);
  PyObject* const args[] = {sizes.ptr(), steps.ptr(), torch.dtypes[int(dtype)],
                            torch_device_of(device)};
  const auto make = [&] {
    PyObject* made;
    park_if_ended([&] { made = PyObject_Vectorcall(torch.empty_strided, args, 2, keywords); });
    return checked(made);
  };
  try {
    return make();
  } catch (const nb::python_error& error) {
    if (!on_out_of_memory || !error.matches(torch.out_of_memory_error)) throw;
    if (!is_true(call(on_out_of_memory, nb::make_tuple(device.name().c_str()).ptr()))) throw;
  }
  return make();
}

TorchAllocations::TorchAllocations() : outer_(innermost) {
  notice_streams();
  innermost = this;
}

TorchAllocations::~TorchAllocations() { innermost = outer_; }

void* TorchAllocations::allocate(Device& device, const Dims& shape, const Dims& strides,
                                 DType dtype) {
  if (!innermost) return nullptr;
  if (std::vector<Allocation>* spares = innermost->spares) {
    const auto spare = std::ranges::find_if(*spares, [&](const Allocation& each) {
      const Tensor& x = each.tensor;
      return x.dtype() == dtype && x.shape() == shape && x.strides() == strides;
    });
    if (spare != spares->end()) {
      innermost->allocations_.push_back(std::move(*spare));
      spares->erase(spare);
      return innermost->allocations_.back().tensor.bytes();
    }
  }
  Allocation made{empty_in_torch(device, shape, strides, dtype), {}};
  if (const FallbackReason reason = borrow_tensor(made.object.ptr(), made.tensor, true)) {
    unsupported(reason);
  }
  return innermost->allocations_.emplace_back(std::move(made)).tensor.bytes();
}

TorchAllocations::Allocation* TorchAllocations::holding(const Tensor& tensor) {
  for (Allocation& each : allocations_) {
    const Tensor& made = each.tensor;
    const std::byte* end =
        made.bytes() + span_of(made.shape(), made.strides()) * size_of(made.dtype());
    if (made.bytes() <= tensor.bytes() && tensor.bytes() < end) return &each;
  }
  return nullptr;
}

nb::object TorchAllocations::to_python(const Tensor& tensor) const {
  for (const auto& [object, made] : allocations_) {
    if (made.bytes() != tensor.bytes()) continue;
    // In place, so that the result is not a view.
    if (made.shape() != tensor.shape() || made.strides() != tensor.strides()) {
      object.attr("as_strided_")(to_tuple(tensor.shape()), to_tuple(tensor.strides()));
    }
    wrap(object.ptr(), torch.remote_type);
    return object;
  }
  throw std::logic_error("a result on a discrete device is not one of torch's tensors");
}

void define_torch_allocations(nb::module_& module) {
  module.def("set_out_of_memory_hook",
             [](nb::callable hook) { on_out_of_memory = hook.release().ptr(); });
}

}  // namespace rt::bindings
