// Arithmetic on shapes and strides. Strides count elements and are never negative.
#pragma once

#include <optional>

#include "core/dims.h"

namespace rt {

Dims contiguous_strides(const Dims& shape);

// Strides without gaps, with the dimensions in `innermost_first` order.
Dims dense_strides(const Dims& shape, const Dims& innermost_first);

// Whether the elements fill one range of memory exactly once, in any order.
bool is_dense(const Dims& shape, const Dims& strides);

// Whether `strides` equal `expected` wherever a stride matters.
bool strides_match(const Dims& shape, const Dims& strides, const Dims& expected);

// Elements from the first to the last one addressed. Throws if a size is negative or too large.
int64_t span_of(const Dims& shape, const Dims& strides);

Dims broadcast_shapes(const Dims& a, const Dims& b);

// The strides that show the same elements, in order, as `new_shape`, if any do.
std::optional<Dims> reshaped_strides(const Dims& shape, const Dims& strides, const Dims& new_shape);

}  // namespace rt
