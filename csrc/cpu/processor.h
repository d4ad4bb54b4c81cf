#pragma once

namespace rt::cpu {

struct Processor {
  bool avx2 = false;    // with FMA and F16C
  bool avx512 = false;  // F, BW, DQ and VL
  bool avx_vnni = false;
  bool avx512_vnni = false;
  bool dotprod = false;  // Arm's
  bool i8mm = false;     // Arm's
  bool bfloat16_matmuls = false;
};

// Tests may take extensions away, while no kernel runs.
Processor& processor();

}  // namespace rt::cpu
