// The register tile of matmuls whose weights were packed beforehand. Here the activations are
// broadcast from where they lie, so nothing is packed at run time and channels come out last.
#pragma once

#include <span>

#include "common/fused_tasks.h"
#include "cpu/gemm/micro_kernel.h"

namespace rt::cpu::RT_ISA {

// A stretch of the depth that is contiguous in A, at `offset` from the start of every row.
struct Run {
  int64_t offset, length;
};

// The kernel takes so many steps of the depth in each turn of its loop.
inline constexpr int kStepsPerTurn = 8;

// Memory that a later tile will need, prefetched `step` bytes further in each turn.
struct Lookahead {
  const std::byte* first;
  int64_t step;
};

// C[rows][width] = A[rows][runs] B[runs][width] + bias + addend, where width is whole vectors.
struct PackedTile {
  const float* const* a;      // The start of each row.
  std::span<const Run> runs;  // At least one.
  const float* b;
  int64_t panel_stride;  // From one packed panel of B to the next.
  float* c;
  int64_t c_stride;
  const float* bias;
  const float* addend;  // May be null, or C itself.
  int64_t addend_stride;
  bool relu;
  Lookahead next_b, next_a;
};

// For 1 to kTileRows rows and 1 to kTileVectors vectors, and the step of `next_b`.
using PackedKernel = void (*)(const PackedTile&);
PackedKernel packed_kernel(int rows, int vectors, int64_t prefetch_step);

}  // namespace rt::cpu::RT_ISA
