#pragma once

#include "core/device.h"

namespace rt::npu {

inline constexpr int kDeviceCount = 2;

// "npu:0" and so on. The first call registers them all. They have no memory until they are
// configured.
Device& device(int index);

}  // namespace rt::npu
