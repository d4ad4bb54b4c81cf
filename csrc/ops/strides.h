// torch's rules for the strides of a result. Later calls to `view` depend on them.
#pragma once

#include "common/kernels.h"
#include "ops/value.h"

namespace rt::ops {

// `format` is not Preserve.
Dims format_strides(const Dims& shape, MemoryFormat format);

// Channels-last if the strides are ordered that way, gaps or not; otherwise contiguous.
MemoryFormat suggested_format(const Tensor& tensor);

// The strides of torch.empty_like.
Dims strides_like(const Tensor& tensor, MemoryFormat format = MemoryFormat::Preserve);

// An elementwise result follows its operands' layouts; the earlier operand wins.
Dims elementwise_strides(const Dims& shape, std::span<const Operand> operands);

}  // namespace rt::ops
