#pragma once

#include <cstdint>

namespace rt::npu {

// The parameters of the timing model. docs/npu.md explains them, and Python checks them.
struct Hardware {
  int64_t tiles = 1;
  int64_t macs_per_cycle = 1, int8_macs_per_cycle = 1;  // In each tile.
  int64_t array_rows = 1, array_columns = 1;
  double array_efficiency = 1;
  int64_t vector_lanes = 1;
  int64_t function_cost = 1, norm_cost = 1, softmax_cost = 1;  // In vector operations.
  int64_t on_chip_bytes = 1 << 20;                             // In each tile.
  double clock_hz = 1;
  double dram_bytes_per_second = 1, dma_bytes_per_second = 1;
  double dram_latency_seconds = 0, launch_seconds = 0;
  double host_macs_per_second = 1;
};

// Both devices have the same.
struct Settings {
  Hardware hardware;
  uint64_t capacity = 0;
  bool half_matmuls = true;
};

const Settings& settings();

// Takes effect at the next task or allocation. Live tensors stay, even past a smaller capacity.
void configure(const Settings& replacement);

}  // namespace rt::npu
