#pragma once

#include "common/image_tasks.h"
#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_ISA {

// The InterpolateTask that has a grid.
void sample_grid(const InterpolateTask& task);

}  // namespace rt::cpu::RT_ISA
