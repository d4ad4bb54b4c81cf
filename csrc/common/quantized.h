// Quantized weights in memory: the same bytes on every device and instruction set.
//
// A [rows, cols] matrix, whose products sum over `cols`, is a contiguous uint8 tensor of shape
// [ceil(rows / 16), ceil(cols / 32), sizeof(Block)]. Its last size tells the two formats apart.
// A block interleaves 16 rows four bytes at a time, so that a vector's lanes, or a warp's threads,
// each work on a row of their own and never add across lanes. Rows past the last are all zeros.
// Columns past the last have the code 0, and must be multiplied by zero.
//
// Scales and offsets are bfloat16, which has float's range: no weight is too small or too large.
// One near the top of its dtype's range may have been rounded past it, so dequantizing clamps.
#pragma once

#include <bit>
#include <cstdint>

namespace rt::quantized {

inline constexpr int kPanelRows = 16;
inline constexpr int kBlockCols = 32;

// Everything here is constexpr, which also makes it callable from CUDA device code.
constexpr float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr int64_t panel_count(int64_t rows) { return (rows + kPanelRows - 1) / kPanelRows; }
constexpr int64_t block_count(int64_t cols) { return (cols + kBlockCols - 1) / kBlockCols; }

// weight = scale * code, with a code in [-127, 127].
struct Int8Block {
  static constexpr int kBits = 8;
  static constexpr int kWords = kBlockCols / 4;

  uint16_t scales[kPanelRows];
  uint32_t words[kWords][kPanelRows];  // Byte i of word w is column 4w + i.

  constexpr float scale(int row) const { return from_bfloat16(scales[row]); }
  constexpr float offset(int) const { return 0; }
  constexpr int code(int row, int col) const {
    return static_cast<int8_t>(words[col / 4][row] >> (col % 4 * 8));
  }
};

// weight = scale * code + offset, with a code in [0, 15].
struct Int4Block {
  static constexpr int kBits = 4;
  static constexpr int kWords = kBlockCols / 8;

  uint16_t scales[kPanelRows];
  uint16_t offsets[kPanelRows];
  // Byte i of word w has column 8w + i in its low half, and column 8w + 4 + i in its high half.
  uint32_t words[kWords][kPanelRows];

  constexpr float scale(int row) const { return from_bfloat16(scales[row]); }
  constexpr float offset(int row) const { return from_bfloat16(offsets[row]); }
  constexpr int code(int row, int col) const {
    return words[col / 8][row] >> (col % 4 * 8 + (col & 4)) & 15;
  }
};

static_assert(sizeof(Int8Block) == 544 && sizeof(Int4Block) == 320);

// One weight of a matrix that is `blocks` blocks wide. The product is exact, so it makes no
// difference whether a compiler fuses it with the sum.
template <class Block>
constexpr float weight_at(const Block* matrix, int64_t blocks, int64_t row, int64_t col) {
  const Block& block = matrix[row / kPanelRows * blocks + col / kBlockCols];
  const int lane = row % kPanelRows;
  return block.scale(lane) * block.code(lane, col % kBlockCols) + block.offset(lane);
}

// Calls `function.operator()<Block>()` with the format whose blocks have this many bytes.
template <class Function>
decltype(auto) with_block_type(int64_t block_bytes, Function&& function) {
  if (block_bytes == sizeof(Int4Block)) return function.template operator()<Int4Block>();
  return function.template operator()<Int8Block>();
}

}  // namespace rt::quantized
