#pragma once

#include "core/parallel.h"
#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_ISA {

// How many columns a task takes of `matrices` matrices that cannot be split by rows: at most
// `widest`, and fewer if threads would otherwise be idle. Whole cache lines of any dtype but bytes.
inline int64_t strip_width(int64_t matrices, int64_t rows, int64_t cols, int64_t widest) {
  const int workers = worker_count(matrices * rows * cols, kElementGrain);
  const int64_t share = ceil_div(cols, ceil_div(workers, matrices));
  return std::min({round_up(share, 32), cols, widest});
}

}  // namespace rt::cpu::RT_ISA
