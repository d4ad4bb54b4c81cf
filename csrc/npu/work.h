// What a task asks of the hardware. docs/npu.md gives the formulas and their assumptions.
#pragma once

#include "npu/settings.h"

namespace rt::npu {

struct Work {
  double cycles = 0;     // Of the busiest tile.
  double dma_bytes = 0;  // Between DRAM and on-chip memory.
  int64_t multiply_adds = 0;

  friend Work operator+(const Work& a, const Work& b) {
    return {a.cycles + b.cycles, a.dma_bytes + b.dma_bytes, a.multiply_adds + b.multiply_adds};
  }
};

// `batches` matmuls of [rows, depth] by [depth, cols]. The bytes are those of whole operands.
struct Matmul {
  int64_t batches, rows, cols, depth;
  int64_t left_bytes, right_bytes, out_bytes;
  bool integer = false;
};

Work matmul_work(const Hardware& hardware, const Matmul& matmul);

// `operations` on the vector lanes, with `bytes` each moved once.
Work vector_work(const Hardware& hardware, double operations, double bytes);

}  // namespace rt::npu
