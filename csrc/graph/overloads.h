// Operations that only graphs use. Eager calls leave views and sizes to torch, which
// must track them for autograd.
#pragma once

#include "ops/op.h"

namespace rt::graph {

// The op table's overloads, and then these families'.
const std::vector<const ops::Op*>& all_overloads();
std::vector<const ops::Op*> overloads_named(std::string_view name);

ops::OpList view_ops();
ops::OpList size_ops();
ops::OpList composite_ops();
ops::OpList position_ops();

// `shape` with its dimensions [first, last) replaced.
inline Dims spliced(const Dims& shape, int first, int last, const Dims& sizes) {
  Dims result = shape.slice(0, first);
  for (int64_t size : sizes) result.push_back(size);
  for (int64_t size : shape.slice(last, shape.size())) result.push_back(size);
  return result;
}

}  // namespace rt::graph
