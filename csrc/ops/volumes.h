#pragma once

#include "ops/op.h"

namespace rt::ops {

// For graphs, with the arguments of fused_conv2d.
Result fused_conv3d(const Call& call);

}  // namespace rt::ops
