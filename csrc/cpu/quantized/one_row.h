// A single row of input, as in decoding. What the general path sets up for each strip would then
// take half as long as a narrow strip's products. The results are the same bits.
#pragma once

#include "cpu/quantized/jobs.h"
#include "cpu/quantized/rounded_input.h"

namespace rt::cpu::RT_ISA {

// Stores the job's columns, before the activation. `upcoming` is for its first panel.
void multiply_one_row(const FusedQuantizedMatmulTask& task, const Job& job,
                      const MicroKernel& kernel, const RoundedInput& input, Upcoming upcoming);

}  // namespace rt::cpu::RT_ISA
