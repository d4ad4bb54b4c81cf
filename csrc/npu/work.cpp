#include "npu/work.h"

#include <cmath>
#include <limits>

#include "core/dims.h"

namespace rt::npu {
namespace {

// Half of the on-chip memory holds a block of float32 sums, while operands stream through the other
// half. The left operand is read once for each block of columns, and the right for each of rows.
double least_traffic(const Hardware& hardware, const Matmul& matmul) {
  const int64_t sums = std::max<int64_t>(hardware.tiles * hardware.on_chip_bytes / 2 / 4, 1);
  double least = std::numeric_limits<double>::infinity();
  for (int64_t row_blocks = 1;; row_blocks += ceil_div(row_blocks, 8)) {
    const int64_t rows = ceil_div(matmul.rows, row_blocks), cols = sums / rows;
    if (cols > 0) {
      least = std::min(least, 1.0 * matmul.left_bytes * ceil_div(matmul.cols, cols) +
                                  1.0 * matmul.right_bytes * row_blocks);
    }
    if (cols >= matmul.cols || rows == 1) return least + matmul.out_bytes;
  }
}

}  // namespace

Work matmul_work(const Hardware& hardware, const Matmul& matmul) {
  const int64_t rate = matmul.integer ? hardware.int8_macs_per_cycle : hardware.macs_per_cycle;
  const double depth_per_cycle = 1.0 * rate / (hardware.array_rows * hardware.array_columns);
  const int64_t patches = matmul.batches * ceil_div(matmul.rows, hardware.array_rows) *
                          ceil_div(matmul.cols, hardware.array_columns);
  return {ceil_div(patches, hardware.tiles) * std::ceil(matmul.depth / depth_per_cycle) /
              hardware.array_efficiency,
          least_traffic(hardware, matmul),
          matmul.batches * matmul.rows * matmul.cols * matmul.depth};
}

Work vector_work(const Hardware& hardware, double operations, double bytes) {
  return {std::ceil(operations / (hardware.tiles * hardware.vector_lanes)), bytes};
}

}  // namespace rt::npu
