#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "common/generator.h"
#include "core/scalar.h"
#include "core/tensor.h"

namespace rt::ops {

enum class MemoryFormat { Preserve, Contiguous, ChannelsLast, ChannelsLast3d };

// An argument or a result. The monostate is Python's None.
using Value = std::variant<std::monostate, Scalar, Tensor, Dims, std::vector<Tensor>,
                           std::string_view, DType, MemoryFormat, Generator>;

}  // namespace rt::ops
