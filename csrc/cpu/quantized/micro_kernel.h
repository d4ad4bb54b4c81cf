// The innermost loop of a quantized product: a few rows of the input times a strip of the weights.
//
// A strip is one panel, or two where a panel is a single vector. Each lane belongs to one row of
// the weights, and the input is broadcast. A block's products are summed exactly, in integers, and
// then scaled and added to float totals, which stay in the L1 cache to leave the registers free.
#pragma once

#include "cpu/quantized/activations.h"
#include "cpu/simd/integer_dot.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {

inline constexpr int kPanelVectors = quantized::kPanelRows / Words::kLanes;
inline constexpr int kStripVectors = std::max(2, kPanelVectors);
inline constexpr int kStripPanels = kStripVectors / kPanelVectors;
inline constexpr int kStripWidth = kStripVectors * Words::kLanes;

// The sums fill what registers the weights, a broadcast and a product leave.
inline constexpr int kTileRows = std::min(8, (kVectorRegisters - 2) / kStripVectors - 1);
// Unpacking in registers needs a few more.
inline constexpr int kFewRows = std::min(3, kTileRows);

inline constexpr int kCacheLine = 64;

// The weights that step `step` of a block multiplies, for the lanes from `row` on.
template <class Dot>
RT_INLINE Words unpack(const quantized::Int8Block& block, int step, int row) {
  const int word = Dot::kElements == 2 ? step / 2 : step % block.kWords;
  const Words bytes = Words::load(reinterpret_cast<const int32_t*>(&block.words[word][row]));
  if (Dot::kElements == 4) return bytes;
  const Vec<int16_t> halves = bit_cast<int16_t>(bytes);
  return bit_cast<int32_t>((step % 2 ? halves : halves << 8) >> 8);
}

template <class Dot>
RT_INLINE Words unpack(const quantized::Int4Block& block, int step, int row) {
  const int quad = Dot::kElements == 2 ? step / 2 : step % (2 * block.kWords);
  const auto halves = bit_cast<uint16_t>(Vec<uint32_t>::load(&block.words[quad / 2][row]));
  const int shift = quad % 2 * 4 + (Dot::kElements == 2 ? step % 2 * 8 : 0);
  if (shift == 12) return bit_cast<int32_t>(halves >> shift);
  return bit_cast<int32_t>(halves >> shift) & (Dot::kElements == 2 ? 0x000f000f : 0x0f0f0f0f);
}

// A strip as it is stored.
template <class Dot, class Block>
struct PackedStrip {
  static constexpr bool kHasOffsets = Block::kBits == 4;
  // Far enough to cover the latency of memory at its full bandwidth.
  static constexpr int kBytesAhead = 3072;

  const Block* panels[kStripPanels];

  RT_INLINE Words weights(int64_t block, int step, int vector) const {
    return unpack<Dot>(panels[vector / kPanelVectors][block], step, first_row(vector));
  }
  RT_INLINE Vec<float> scales(int64_t block, int vector) const {
    return widen(panels[vector / kPanelVectors][block].scales, vector);
  }
  RT_INLINE Vec<float> offsets(int64_t block, int vector) const {
    return widen(panels[vector / kPanelVectors][block].offsets, vector);
  }
  RT_INLINE void look_ahead(int64_t block) const {
    for (const Block* panel : panels) {
      const char* const ahead = reinterpret_cast<const char*>(panel + block) + kBytesAhead;
#pragma GCC unroll 9
      for (size_t at = 0; at < sizeof(Block); at += kCacheLine) __builtin_prefetch(ahead + at);
    }
  }

 private:
  static constexpr int first_row(int vector) { return vector % kPanelVectors * Words::kLanes; }
  static RT_INLINE Vec<float> widen(const uint16_t* values, int vector) {
    return load_widened(reinterpret_cast<const BFloat16*>(values) + first_row(vector));
  }
};

// A block of a strip, unpacked once for many rows of the input.
template <class Dot>
struct UnpackedBlock {
  static constexpr int kDistinctSteps = quantized::kBlockCols / Dot::kElements;

  Words weights[kDistinctSteps][kStripVectors];
  Vec<float> scales[kStripVectors], offsets[kStripVectors];
};

template <class Dot, bool HasOffsets>
struct UnpackedStrip {
  static constexpr bool kHasOffsets = HasOffsets;

  const UnpackedBlock<Dot>* blocks;
  // The packed weights that come next, fetched a few lines with each block.
  const char* upcoming[kStripPanels];
  int lines_per_block;

  RT_INLINE Words weights(int64_t block, int step, int vector) const {
    return blocks[block].weights[step % blocks->kDistinctSteps][vector];
  }
  RT_INLINE Vec<float> scales(int64_t block, int vector) const {
    return blocks[block].scales[vector];
  }
  RT_INLINE Vec<float> offsets(int64_t block, int vector) const {
    return blocks[block].offsets[vector];
  }
  RT_INLINE void look_ahead(int64_t block) const {
    for (int line = 0; line < lines_per_block; ++line) {
      for (const char* at : upcoming) prefetch(at + (block * lines_per_block + line) * kCacheLine);
    }
  }
};

template <class Dot, class Block>
[[gnu::flatten]] void unpack_strip(UnpackedBlock<Dot>* target, PackedStrip<Dot, Block> strip,
                                   int64_t blocks) {
  for (int64_t block = 0; block < blocks; ++block, ++target) {
    unrolled<kStripVectors>([&](int v) {
      unrolled<UnpackedBlock<Dot>::kDistinctSteps>(
          [&](int step) { target->weights[step][v] = strip.weights(block, step, v); });
      target->scales[v] = strip.scales(block, v);
      if constexpr (strip.kHasOffsets) target->offsets[v] = strip.offsets(block, v);
    });
  }
}

// totals[Rows][kStripWidth] += input[Rows][blocks] . strip[blocks]
template <class Dot, int Rows, class Strip>
[[gnu::flatten, gnu::noinline]] void multiply_strip(float* totals, Activations input,
                                                    const Strip strip, int64_t blocks) {
  using V = Vec<float>;
  for (int64_t block = 0; block < blocks; ++block, input = input.at(0, 1)) {
    strip.look_ahead(block);
    if constexpr (Rows == kTileRows) {
      unrolled<Rows>([&](int row) { __builtin_prefetch(input.blocks + Rows + row); });
    }
    Words sums[Rows][kStripVectors];
    unrolled<Rows * kStripVectors>([&](int i) { sums[i / kStripVectors][i % kStripVectors] = 0; });
#pragma GCC unroll 16
    for (int step = 0; step < kBlockSteps; ++step) {
      const bool ends_high_bytes = Dot::kElements == 4 && step == kBlockSteps / 2 - 1;
      Words weights[kStripVectors];
      unrolled<kStripVectors>([&](int v) { weights[v] = strip.weights(block, step, v); });
      unrolled<Rows>([&](int row) {
        const Words values = input.blocks[row].words[step];
        unrolled<kStripVectors>([&](int v) {
          const Words sum = Dot::add(sums[row][v], weights[v], values);
          sums[row][v] = ends_high_bytes ? sum << 8 : sum;
        });
      });
    }
    unrolled<kStripVectors>([&](int v) {
      const V scales = strip.scales(block, v);
      V offsets = 0;
      if constexpr (Strip::kHasOffsets) offsets = strip.offsets(block, v);
      unrolled<Rows>([&](int row) {
        float* const at = totals + row * kStripWidth + v * V::kLanes;
        V total = fma(convert<float>(sums[row][v]), scales, V::load(at));
        if constexpr (Strip::kHasOffsets) total = fma(offsets, input.sums[row], total);
        total.store(at);
      });
    });
  }
}

}  // namespace rt::cpu::RT_ISA
