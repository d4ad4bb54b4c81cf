// Operations by name, for C++ programs:
//
//     Tensor total = compute("sum", {x}, {{"dim", Dims{1}}, {"keepdim", true}});
#pragma once

#include <utility>

#include "ops/op.h"

namespace rt::ops {

using Keyword = std::pair<std::string_view, Value>;

// Runs the first overload whose signature takes these arguments, or throws an Error. A result that
// is the first argument itself is filled in.
Result invoke(std::string_view name, const std::vector<Value>& arguments,
              const std::vector<Keyword>& keywords = {});

// The same, for an operation that gives one tensor.
Tensor compute(std::string_view name, const std::vector<Value>& arguments,
               const std::vector<Keyword>& keywords = {});

}  // namespace rt::ops
