#include "core/layout.h"

namespace rt {

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

Dims dense_strides(const Dims& shape, const Dims& innermost_first) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int64_t dim : innermost_first) {
    strides[dim] = stride;
    stride *= shape[dim];
  }
  return strides;
}

bool is_dense(const Dims& shape, const Dims& strides) {
  const int64_t count = shape.product();
  for (int64_t covered = 1; covered < count;) {
    int dim = 0;
    while (dim < shape.size() && (shape[dim] == 1 || strides[dim] != covered)) ++dim;
    if (dim == shape.size()) return false;
    covered *= shape[dim];
  }
  return true;
}

bool strides_match(const Dims& shape, const Dims& strides, const Dims& expected) {
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] != 1 && strides[dim] != expected[dim]) return shape.product() == 0;
  }
  return true;
}

int64_t span_of(const Dims& shape, const Dims& strides) {
  constexpr int64_t kLimit = int64_t{1} << 59;  // Leaves room to multiply by an element's size.
  int64_t span = 1, count = 1;
  for (int dim = 0; dim < shape.size(); ++dim) {
    const int64_t size = std::max<int64_t>(shape[dim], 1);
    int64_t reach;
    if (shape[dim] < 0 || strides[dim] < 0 || __builtin_mul_overflow(count, size, &count) ||
        __builtin_mul_overflow(size - 1, strides[dim], &reach) || reach > kLimit - span) {
      fail("no buffer can hold shape ", shape, " with strides ", strides);
    }
    span += reach;
  }
  return shape.product() == 0 ? 0 : span;
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Dims shape = a;
  for (int dim = 0; dim < b.size(); ++dim) {
    int64_t& size = shape[dim + a.size() - b.size()];
    if (size == 1) size = b[dim];
    if (b[dim] != 1 && b[dim] != size) fail("shapes ", a, " and ", b, " do not broadcast");
  }
  return shape;
}

std::optional<Dims> reshaped_strides(const Dims& shape, const Dims& strides,
                                     const Dims& new_shape) {
  if (shape.product() != new_shape.product()) fail("cannot view ", shape, " as ", new_shape);
  if (shape.product() == 0) return contiguous_strides(new_shape);
  // From the innermost outwards, cut each new dimension off a run of evenly spaced elements.
  Dims new_strides = new_shape;
  int64_t run = 1, step = 1;
  int source = shape.size() - 1;
  for (int dim = new_shape.size() - 1; dim >= 0; --dim) {
    for (; run % new_shape[dim] != 0; --source) {
      if (shape[source] == 1) continue;
      if (run == 1) step = strides[source];
      if (strides[source] != run * step) return std::nullopt;
      run *= shape[source];
    }
    new_strides[dim] = step;
    step *= new_shape[dim];
    run /= new_shape[dim];
  }
  return new_strides;
}

}  // namespace rt
