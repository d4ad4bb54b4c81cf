// The input of a quantized product, rounded to 16-bit integers with one scale per row.
//
// Sixteen bits are what lets outlier channels through: beside an outlier the other channels lose
// 256 times less than at 8 bits, which is far less than rounding the outlier's own weights costs.
// On AVX2 they are also free, since 8-bit products that cannot saturate take as many instructions.
#pragma once

#include "common/quantized.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

inline constexpr int kBlockSteps = quantized::kBlockCols / 2;

// One block of one row, as the words that a dot product of `elements` per lane broadcasts.
// With 2, words 2q and 2q + 1 hold columns (4q, 4q + 2) and (4q + 1, 4q + 3).
// With 4, a value is 256 * high + low: the high bytes come first, and then the low ones.
struct ActivationBlock {
  int32_t words[kBlockSteps];
};

// Some rows, interleaved: block b of row r is at [b * stride + r].
struct Activations {
  ActivationBlock* blocks;
  float* sums;  // Of each block's integers, which multiply its offset.
  int64_t stride;

  Activations at(int64_t row, int64_t block) const {
    return {blocks + block * stride + row, sums + block * stride + row, stride};
  }
};

// Rounds one row into the first of `target`, and returns what its integers are multiples of:
// NaN if the row is not finite. The sums are filled in only if asked for.
float round_activations(Activations target, const Tile& row, int64_t cols, int elements, bool sums);

}  // namespace rt::cpu::RT_ISA
