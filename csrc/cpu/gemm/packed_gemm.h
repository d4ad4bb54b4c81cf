// out[rows][cols] = activation(A[rows][depth] B[depth][cols] + bias + residual), in float32, for a
// batch of matrices B that were packed beforehand.
//
// A is read in place, and may be the patches of channels-last images: a row starts at a pixel, and
// its depth is a few contiguous segments.
#pragma once

#include "cpu/gemm/packed_kernel.h"

namespace rt::cpu::RT_ISA {

// Where the rows of A start: `width` of them in a line, and `height` lines in an image.
struct RowGrid {
  int64_t step, width = INT64_MAX, line_stride = 0, height = 1, image_stride = 0;
};

struct PackedGemm {
  int64_t batches = 1, rows, cols;

  const float* a;
  RowGrid grid;
  std::span<const int64_t> segments;  // Offsets from the start of a row.
  int64_t segment_length;
  int64_t a_batch_stride = 0;

  const float* b;

  float* out;
  int64_t out_stride, out_batch_stride = 0;

  // Each may be null. In the first two, the batches lie side by side, `cols` apart.
  const float *bias = nullptr, *residual = nullptr;
  int64_t residual_stride = 0;
  const Program* activation = nullptr;

  // Memory of one B's size to prefetch in place of B itself, which is then in the cache already.
  const float* upcoming = nullptr;

  // As many threads as pay for themselves.
  int workers() const;
  // One worker goes through the batches in order.
  void run(int workers) const;
};

// The segments of a plain matrix.
inline constexpr int64_t kOneSegment[] = {0};

}  // namespace rt::cpu::RT_ISA
