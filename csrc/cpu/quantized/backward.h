#pragma once

#include "common/quantized_tasks.h"
#include "cpu/simd/isa.h"

namespace rt::cpu::RT_ISA {

// A QuantizedMatmulTask that is `backward`.
void multiply_backward(const QuantizedMatmulTask& task);

}  // namespace rt::cpu::RT_ISA
