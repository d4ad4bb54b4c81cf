#pragma once

#include <memory>

#include "core/buffer.h"

namespace rt::cuda {

// Page-locked host memory of just this size, where torch would round up to a power of two. Any GPU
// reads it directly, and `ordinal` is one that is in use. Dropping it waits for their copies.
std::shared_ptr<Buffer> pinned_buffer(int ordinal, size_t bytes);

}  // namespace rt::cuda
