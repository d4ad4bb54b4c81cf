#include "ops/primitives.h"

#include "ops/elementwise_plan.h"
#include "ops/strides.h"

namespace rt::ops {

Tensor as_dtype(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype ? tensor : copy_of(tensor, strides_like(tensor), dtype);
}

Tensor as_contiguous(const Tensor& tensor, MemoryFormat format) {
  const Dims strides = format_strides(tensor.shape(), format);
  return strides_match(tensor.shape(), tensor.strides(), strides)
             ? tensor.as_strided(tensor.shape(), strides)
             : copy_of(tensor, strides, tensor.dtype());
}

Tensor reshape(const Tensor& tensor, const Dims& shape) {
  std::optional<Tensor> view = tensor.try_view(shape);
  return view ? *std::move(view) : as_contiguous(tensor).view(shape);
}

Dims shape_around(const Dims& shape, int64_t dim) {
  if (shape.empty()) return shape_around({1}, dim);
  const int at = wrap_dim(dim, shape.size());
  return {shape.slice(0, at).product(), shape[at], shape.slice(at + 1, shape.size()).product()};
}

void apply_into(const Tensor& out, ElementwiseOp op, std::initializer_list<Operand> inputs) {
  launch(ElementwiseTask{op, widened(out.dtype()), out, inputs});
}

Tensor apply(ElementwiseOp op, std::initializer_list<Operand> inputs) {
  return ElementwisePlan(op, inputs, inputs.size(), DType::Float32).run();
}

Scalar item(const Tensor& tensor) {
  require_supported(tensor.rank() == 0, "the value has dimensions");
  return with_type(tensor.dtype(), [&]<class T> {
    T value;
    tensor.device().copy_to_host(&value, tensor.bytes(), sizeof value);
    if constexpr (is_float(dtype_of<T>)) return Scalar(cast<double>(value));
    const int64_t whole = cast<int64_t>(value);
    return tensor.dtype() == DType::Bool ? Scalar(whole != 0) : Scalar(whole);
  });
}

std::vector<int64_t> integers_in(const Tensor& tensor) {
  require(tensor.dtype() == DType::Int64 || tensor.dtype() == DType::Int32,
          "an index is not an integer");
  const Tensor wide = as_contiguous(as_dtype(tensor, DType::Int64));
  std::vector<int64_t> values(tensor.numel());
  if (!values.empty())
    tensor.device().copy_to_host(values.data(), wide.bytes(), values.size() * sizeof(int64_t));
  return values;
}

bool all_true(const Tensor& flags) {
  if (flags.numel() == 0) return true;
  const Tensor least = Tensor::empty(flags.device(), Dims::filled(flags.rank(), 1), DType::Bool);
  launch(ReduceTask{ReduceOp::Min, DType::Bool, least, flags});
  uint8_t result;
  flags.device().copy_to_host(&result, least.bytes(), 1);
  return result != 0;
}

}  // namespace rt::ops
