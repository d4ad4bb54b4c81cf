// The table of elementwise operations as data, for code that does not instantiate their functors.
#pragma once
#include <algorithm>

#include "common/elementwise_op.h"
#include "common/functors.h"

namespace rt {

struct ElementwiseRow {
  ElementwiseOp op;
  const char* name;
  const char* signature;
  int arity;
};

// In the order of ElementwiseOp.
inline constexpr ElementwiseRow kElementwiseRows[] = {
#define RT_ROW(name, functor, rule, signature) \
  {ElementwiseOp::name, #name, signature, functors::kArity<functors::functor>},
    RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
};

static_assert(std::ranges::max(kElementwiseRows, {}, &ElementwiseRow::arity).arity <= kMaxArity,
              "a functor takes more arguments than the kernels have room for");

}  // namespace rt
