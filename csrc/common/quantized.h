// Quantized weights in memory: the same bytes on every device and instruction set.
//
// A [rows, cols] matrix, whose matmuls sum over `cols`, is a contiguous uint8 tensor of shape
// [ceil(rows / 16), ceil(cols / 32), block bytes]. A block holds the codes of 16 rows and 32
// columns, then a scale for each row, and then an offset for each if the format has them.
//
// The codes interleave the rows four bytes at a time, so that a vector's lanes, or a warp's
// threads, each work on a row of their own and never add across lanes. They are stored unsigned,
// as x86's dot products want them. Rows past the last have the scale and offset 0. Codes past the
// last row or column are 0, and must be multiplied by zero.
//
// Everything here is constexpr, which also makes it callable from CUDA device code.
#pragma once

#include "core/dtype.h"

namespace rt::quantized {

inline constexpr int kPanelRows = 16;
inline constexpr int kBlockCols = 32;

constexpr int64_t panel_count(int64_t rows) { return (rows + kPanelRows - 1) / kPanelRows; }
constexpr int64_t block_count(int64_t cols) { return (cols + kBlockCols - 1) / kBlockCols; }

enum class Offsets {
  None,        // weight = scale * code
  Added,       // weight = scale * code + offset
  ZeroPoints,  // weight = scale * (code - zero), so a matmul takes -zero * scale for the offset.
};

struct Format {
  const char* name;  // Saved files hold it.
  int bits;
  DType factors;  // Of the scales and offsets.
  Offsets offsets;

  constexpr bool has_offsets() const { return offsets != Offsets::None; }
  // Where a block's parts begin, and where it ends, in words.
  constexpr int scales_at() const { return kPanelRows * bits; }
  constexpr int offsets_at() const { return scales_at() + factor_words(); }
  constexpr int block_words() const { return offsets_at() + has_offsets() * factor_words(); }
  constexpr int block_bytes() const { return 4 * block_words(); }

 private:
  constexpr int factor_words() const { return is_half(factors) ? kPanelRows / 2 : kPanelRows; }
};

// Operations name a format by its place here. The quantizer makes the first two, whose bfloat16
// has float's range, so that no weight is too small or too large. The others hold exactly what
// other tools have quantized.
// clang-format off
inline constexpr Format kFormats[] = {
  {"int8",          8, DType::BFloat16, Offsets::None},
  {"int4",          4, DType::BFloat16, Offsets::Added},
  {"int8_f16",      8, DType::Float16,  Offsets::None},        // Q8_0
  {"int4_f16",      4, DType::Float16,  Offsets::Added},       // Q4_1
  {"int4_f16_zero", 4, DType::Float16,  Offsets::ZeroPoints},  // Q4_0, GPTQ, AWQ
  {"int8_f32",      8, DType::Float32,  Offsets::Added},
  {"int4_f32",      4, DType::Float32,  Offsets::Added},       // Q4_K
  {"int8_f32_zero", 8, DType::Float32,  Offsets::ZeroPoints},  // 8-bit GPTQ, compressed-tensors
  {"int4_f32_zero", 4, DType::Float32,  Offsets::ZeroPoints},  // compressed-tensors
};
// clang-format on
inline constexpr const Format &kInt8 = kFormats[0], &kInt4 = kFormats[1];

// Codes run from -128 to 127, or from 0 to 15. This is added to one to store it.
constexpr int code_bias(int bits) { return bits == 8 ? 128 : 0; }

// Which of a row's words holds a column's code, and how far up. With 4 bits, byte i of word w has
// column 8w + i in its low half, and column 8w + 4 + i in its high half.
constexpr int word_of(int bits, int col) { return col * bits / 32; }
constexpr int shift_of(int bits, int col) { return col % 4 * 8 + (bits == 4 ? col & 4 : 0); }

// The scalar definition of the formats. A weight near the top of its dtype's range may have been
// rounded past it, so dequantizing also clamps.
struct Block {
  const uint32_t* words;
  Format format;

  constexpr int code(int row, int col) const {
    const int bits = format.bits;
    const uint32_t word = words[word_of(bits, col) * kPanelRows + row];
    return static_cast<int>(word >> shift_of(bits, col) & ((1 << bits) - 1)) - code_bias(bits);
  }
  constexpr float scale(int row) const { return factor(format.scales_at(), row); }
  constexpr float offset(int row) const {
    if (!format.has_offsets()) return 0;
    const float stored = factor(format.offsets_at(), row);
    return format.offsets == Offsets::ZeroPoints ? -stored * scale(row) : stored;
  }
  constexpr float zero_point(int row) const {
    return format.offsets == Offsets::ZeroPoints ? factor(format.offsets_at(), row) : 0;
  }
  constexpr float weight(int row, int col) const {
    if (format.offsets != Offsets::ZeroPoints) return scale(row) * code(row, col) + offset(row);
    return scale(row) * (code(row, col) - zero_point(row));
  }

 private:
  constexpr float factor(int first_word, int row) const {
    if (!is_half(format.factors)) return std::bit_cast<float>(words[first_word + row]);
    const uint16_t bits = words[first_word + row / 2] >> row % 2 * 16;
    if (format.factors == DType::Float16) return std::bit_cast<Float16>(bits);
    return std::bit_cast<BFloat16>(bits);
  }
};

struct Matrix {
  const uint32_t* words;
  int64_t blocks;  // In a panel.
  Format format;

  constexpr Block block(int64_t panel, int64_t index) const {
    return {words + (panel * blocks + index) * format.block_words(), format};
  }
  constexpr float weight(int64_t row, int64_t col) const {
    return block(row / kPanelRows, col / kBlockCols).weight(row % kPanelRows, col % kBlockCols);
  }
};

// Calls `function.operator()<Bits>()`. A kernel is compiled for each width of the codes, and reads
// the factors as the format says when it runs.
template <class Function>
decltype(auto) with_bits(const Format& format, Function&& function) {
  if (format.bits == 4) return function.template operator()<4>();
  return function.template operator()<8>();
}

}  // namespace rt::quantized
