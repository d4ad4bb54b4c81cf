#include "core/tensor.h"

namespace rt {

Tensor Tensor::empty(Device& device, const Dims& shape, DType dtype) {
  return empty(device, shape, contiguous_strides(shape), dtype);
}

Tensor Tensor::empty(Device& device, const Dims& shape, const Dims& strides, DType dtype) {
  Tensor tensor = borrow(device, nullptr, shape, strides, dtype);
  const int64_t bytes = span_of(shape, strides) * size_of(dtype);
  tensor.data_ = static_cast<std::byte*>(device.allocate_externally(shape, strides, dtype));
  if (tensor.data_) return tensor;
  tensor.buffer_ = std::make_shared<Buffer>(device.allocator(), bytes);
  tensor.data_ = tensor.buffer_->data();
  return tensor;
}

Tensor Tensor::borrow(Device& device, void* data, const Dims& shape, const Dims& strides,
                      DType dtype) {
  require(shape.size() == strides.size(), "shape and strides differ in length");
  Tensor tensor;
  tensor.device_ = &device;
  tensor.data_ = static_cast<std::byte*>(data);
  tensor.shape_ = shape;
  tensor.strides_ = strides;
  tensor.dtype_ = dtype;
  return tensor;
}

int64_t Tensor::distinct_bytes() const {
  int64_t count = 1;
  for (int dim = 0; dim < rank(); ++dim) count *= strides_[dim] == 0 ? 1 : shape_[dim];
  return std::min(count, span_of(shape_, strides_)) * size_of(dtype_);
}

Tensor Tensor::transpose(int first, int second) const {
  first = wrap_dim(first, rank());
  second = wrap_dim(second, rank());
  Tensor view = *this;
  std::swap(view.shape_[first], view.shape_[second]);
  std::swap(view.strides_[first], view.strides_[second]);
  return view;
}

Tensor Tensor::permute(const Dims& order) const {
  Tensor view = *this;
  unsigned seen = 0;
  for (int dim = 0; dim < order.size(); ++dim) {
    const int source = wrap_dim(order[dim], rank());
    seen |= 1u << source;
    view.shape_[dim] = shape_[source];
    view.strides_[dim] = strides_[source];
  }
  if (order.size() != rank() || seen != (1u << rank()) - 1) {
    fail(order, " is not a permutation of ", rank(), " dimensions");
  }
  return view;
}

Tensor Tensor::narrow(int dim, int64_t start, int64_t length) const {
  dim = wrap_dim(dim, rank());
  if (start < 0 || length < 0 || length > shape_[dim] - start) {
    fail(length, " elements from ", start, " do not fit a dimension of size ", shape_[dim]);
  }
  Tensor view = *this;
  view.shape_[dim] = length;
  if (view.numel() > 0) view.data_ += start * strides_[dim] * size_of(dtype_);
  return view;
}

Tensor Tensor::select(int dim, int64_t index) const {
  dim = wrap_dim(dim, rank());
  Tensor view = narrow(dim, index, 1);
  view.shape_.erase(dim);
  view.strides_.erase(dim);
  return view;
}

Tensor Tensor::unsqueeze(int dim) const {
  dim = wrap_dim(dim, rank() + 1);
  Tensor view = *this;
  view.shape_.insert(dim, 1);
  view.strides_.insert(dim, dim < rank() ? shape_[dim] * strides_[dim] : 1);
  return view;
}

Tensor Tensor::expand(const Dims& shape) const {
  if (broadcast_shapes(shape_, shape) != shape) fail("cannot expand ", shape_, " to ", shape);
  Tensor view = *this;
  view.shape_ = shape;
  view.strides_ = Dims::filled(shape.size(), 0);
  const int added = shape.size() - rank();
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape_[dim] == shape[added + dim]) view.strides_[added + dim] = strides_[dim];
  }
  return view;
}

std::optional<Tensor> Tensor::try_view(const Dims& shape) const {
  const std::optional<Dims> strides = reshaped_strides(shape_, strides_, shape);
  if (!strides) return std::nullopt;
  return as_strided(shape, *strides);
}

Tensor Tensor::view(const Dims& shape) const {
  std::optional<Tensor> view = try_view(shape);
  if (!view) fail("shape ", shape_, " with strides ", strides_, " has no view as ", shape);
  return *std::move(view);
}

Tensor Tensor::as_strided(const Dims& shape, const Dims& strides) const {
  if (shape.size() != strides.size() || span_of(shape, strides) > span_of(shape_, strides_)) {
    fail("shape ", shape, " with strides ", strides, " reaches outside the tensor");
  }
  Tensor view = *this;
  view.shape_ = shape;
  view.strides_ = strides;
  return view;
}

}  // namespace rt
