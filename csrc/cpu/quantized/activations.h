// The input of a quantized matmul: integers with a scale for each block of 32, and outliers.
//
// An outlier is far larger than the rest of its row, and would leave the others in its block few
// steps or none. It is taken out and multiplied as a float, as is whatever is not finite. A row is
// rounded by its own values alone, and alike on every instruction set.
#pragma once

#include "common/quantized.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

// Besides its integers, for one block of one row.
struct BlockTerms {
  float step;      // What the integers are multiples of.
  float sum;       // Of the rounded values, which multiplies the weights' offset.
  int32_t unbias;  // Takes the bias of 8-bit codes out of a sum of products.
};

// How a micro-kernel reads a block of `rows` rows: `depth` columns of each row in turn, until the
// block's end, and then the terms of each.
//
// With a depth of 2, the columns come in the order 0, 2, 1, 3, as they lie in a word of weights.
// With 16 bits and a depth of 4, an integer is 256 * high + low, and four high bytes come first.
struct InputPacking {
  int bits, depth, rows;

  bool operator==(const InputPacking&) const = default;
  constexpr int integer_bytes() const { return rows * quantized::kBlockCols * bits / 8; }
  constexpr int block_bytes() const { return integer_bytes() + rows * sizeof(BlockTerms); }
};

// Some rows, in groups of as many as are packed together. The groups' first blocks come first.
struct Activations {
  std::byte* data;
  int64_t block_stride;  // In bytes.
};

struct Outlier {
  uint32_t col;
  float value;
};

// Rounds the first row of `input` into the first group of `target`, as that group's row `place`.
// Its outliers are appended to `found`. Meanwhile it claims `later`, where a row to come will go:
// every thread has read that memory in the matmul before.
void round_activations(Activations target, Activations later, InputPacking packing, int place,
                       const Tile& input, int64_t cols, std::vector<Outlier>& found);

}  // namespace rt::cpu::RT_ISA
