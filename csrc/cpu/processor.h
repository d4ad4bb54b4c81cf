#pragma once

namespace rt::cpu {

struct Processor {
  bool avx2 = false;    // with FMA and F16C
  bool avx512 = false;  // F, BW, DQ and VL
  bool avx_vnni = false;
  bool avx512_vnni = false;
  bool dotprod = false;  // Arm's
  bool bfloat16_matmuls = false;
};

const Processor& processor();

}  // namespace rt::cpu
