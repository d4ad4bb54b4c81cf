// The innermost loop of a quantized product: a few rows of the input times a strip of the weights.
//
// A strip is one panel, or two where a panel is a single vector. Each lane belongs to one row of
// the weights, and the input is broadcast. A block's products are summed exactly, in integers, and
// then scaled and added to float totals, which a large tile leaves in the L1 cache.
//
// Many rows take a strip that was unpacked for them. A few take a panel at a time, as it is stored.
#pragma once

#include <array>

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
// Unpacking in registers needs a few more, but takes one panel at a time.
inline constexpr int kPanelTileRows = std::clamp((kVectorRegisters - 3) / kPanelVectors - 2, 2, 8);

inline constexpr int kCacheLine = 64;

// The weights that step `step` of a block multiplies, for the lanes from `row` on.
template <class Dot>
RT_INLINE Words unpack(const quantized::Int8Block& block, int step, int row) {
  const int word = Dot::kElements == 2 ? step / 2 : step % block.kWords;
  const Words bytes = load_once(&block.words[word][row]);
  if (Dot::kElements == 4) return bytes;
  const Vec<int16_t> halves = bit_cast<int16_t>(bytes);
  return bit_cast<int32_t>((step % 2 ? halves : halves << 8) >> 8);
}

template <class Dot>
RT_INLINE Words unpack(const quantized::Int4Block& block, int step, int row) {
  const int quad = Dot::kElements == 2 ? step / 2 : step % (2 * block.kWords);
  const auto halves = bit_cast<uint16_t>(load_once(&block.words[quad / 2][row]));
  const int shift = quad % 2 * 4 + (Dot::kElements == 2 ? step % 2 * 8 : 0);
  if (shift == 12) return bit_cast<int32_t>(halves >> shift);
  return bit_cast<int32_t>(halves >> shift) & (Dot::kElements == 2 ? 0x000f000f : 0x0f0f0f0f);
}

// With pairs, a step's 4-bit codes can stay this many bits too high, which spares their shift.
// Steps that are four apart agree in it, and the sum of a block's four still fits 32 bits.
constexpr int excess_bits(int step) { return std::array{0, 8, 4, 0}[step % 4]; }

// The weights to fetch while others are multiplied: `pace` bytes with each block, from `next` on.
// At `end` they go on `jump` bytes further.
struct Upcoming {
  uintptr_t next, end, jump;
  int64_t pace;
};

// A panel as it is stored.
template <class Dot, class Block>
struct PackedPanel {
  static constexpr int kVectors = kPanelVectors;
  static constexpr bool kHasOffsets = Block::kBits == 4, kHasManyRows = false;

  const Block* blocks;
  const Upcoming* upcoming = nullptr;

  RT_INLINE Words weights(int64_t block, int step, int vector) const {
    return unpack<Dot>(blocks[block], step, vector * Words::kLanes);
  }
  // For 4-bit codes in pairs: the weights, shifted left by excess_bits(step).
  RT_INLINE Words raised_weights(int64_t block, int step, int vector) const {
    if (excess_bits(step) == 0) return weights(block, step, vector);
    return load_once(&blocks[block].words[step / 4][vector * Words::kLanes]) &
           0x000f000f << excess_bits(step);
  }
  RT_INLINE Vec<float> scales(int64_t block, int vector) const {
    return widen(blocks[block].scales, vector);
  }
  RT_INLINE Vec<float> offsets(int64_t block, int vector) const {
    return widen(blocks[block].offsets, vector);
  }
  RT_INLINE void look_ahead(int64_t block) const {
    uintptr_t first = upcoming->next + block * upcoming->pace;
    first += first < upcoming->end ? 0 : upcoming->jump;
#pragma GCC unroll 9
    for (int at = 0; at < int{sizeof(Block)}; at += kCacheLine) {
      if (at < upcoming->pace) __builtin_prefetch(reinterpret_cast<const char*>(first + at));
    }
  }

 private:
  static RT_INLINE Vec<float> widen(const uint16_t* values, int vector) {
    return load_widened(reinterpret_cast<const BFloat16*>(values) + vector * Words::kLanes);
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
  static constexpr int kVectors = kStripVectors;
  static constexpr bool kHasOffsets = HasOffsets, kHasManyRows = true;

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
using PackedStrip = std::array<PackedPanel<Dot, Block>, kStripPanels>;

template <class Dot, class Block>
[[gnu::flatten]] void unpack_strip(UnpackedBlock<Dot>* target, const PackedStrip<Dot, Block> strip,
                                   int64_t blocks) {
  for (int64_t block = 0; block < blocks; ++block, ++target) {
    unrolled<kStripVectors>([&](int v) {
      const PackedPanel<Dot, Block>& panel = strip[v / kPanelVectors];
      unrolled<UnpackedBlock<Dot>::kDistinctSteps>([&](int step) {
        target->weights[step][v] = panel.weights(block, step, v % kPanelVectors);
      });
      target->scales[v] = panel.scales(block, v % kPanelVectors);
      if constexpr (Block::kBits == 4) target->offsets[v] = panel.offsets(block, v % kPanelVectors);
    });
  }
}

// totals[Rows][kStripWidth] += input[Rows][blocks] . source[blocks], where the source is an
// UnpackedStrip or a PackedPanel.
template <class Dot, int Rows, class Source>
[[gnu::flatten, gnu::noinline]] void multiply_tile(float* totals, Activations input,
                                                   const Source source, int64_t blocks) {
  using V = Vec<float>;
  constexpr int kVectors = Source::kVectors;
  // A small tile's steps take turns on several sums, or each would wait for the one before.
  constexpr int kChains = std::clamp(Dot::kChains / (Rows * kVectors), 1, 4);
  constexpr bool kRaised = kChains == 4 && Source::kHasOffsets && !Source::kHasManyRows;
  static_assert(kChains == 1 || Dot::kElements == 2);
  // And its totals stay in registers, or each block would wait for the last one's stores.
  constexpr int kHeld = 4 * Rows * kVectors <= kVectorRegisters ? Rows * kVectors : 0;
  const auto total_at = [=](int i) {
    return totals + i / kVectors * kStripWidth + i % kVectors * V::kLanes;
  };
  V held[Rows * kVectors];
  unrolled<kHeld>([&](int i) { held[i] = V::load(total_at(i)); });
  for (int64_t block = 0; block < blocks; ++block, input = input.at(0, 1)) {
    source.look_ahead(block);
    if constexpr (Source::kHasManyRows) {
      unrolled<Rows>([&](int row) { __builtin_prefetch(input.blocks + Rows + row); });
    }
    Words sums[Rows][kVectors][kChains];
    unrolled<Rows * kVectors * kChains>(
        [&](int i) { sums[i % Rows][i / Rows % kVectors][i / Rows / kVectors] = 0; });
#pragma GCC unroll 16
    for (int step = 0; step < kBlockSteps; ++step) {
      const bool ends_high_bytes = Dot::kElements == 4 && step == kBlockSteps / 2 - 1;
      Words weights[kVectors];
      unrolled<kVectors>([&](int v) {
        if constexpr (kRaised) {
          weights[v] = source.raised_weights(block, step, v);
        } else {
          weights[v] = source.weights(block, step, v);
        }
      });
      unrolled<Rows>([&](int row) {
        // What only one vector needs is not worth a register.
        const std::conditional_t<kVectors == 1, const int32_t&, Words> values =
            input.blocks[row].words[step];
        unrolled<kVectors>([&](int v) {
          Words& sum = sums[row][v][step % kChains];
          sum = Dot::add(sum, weights[v], values);
          if (ends_high_bytes) sum = sum << 8;
        });
      });
    }
    unrolled<kVectors>([&](int v) {
      const V scales = source.scales(block, v);
      V offsets = 0;
      if constexpr (Source::kHasOffsets) offsets = source.offsets(block, v);
      unrolled<Rows>([&](int row) {
        Words sum = 0;
        unrolled<kChains>([&](int chain) {
          sum = sum + (sums[row][v][chain] >> (kRaised ? excess_bits(chain) : 0));
        });
        const int i = row * kVectors + v;
        V total = fma(convert<float>(sum), scales, kHeld ? held[i] : V::load(total_at(i)));
        if constexpr (Source::kHasOffsets) total = fma(offsets, input.sums[row], total);
        if constexpr (kHeld > 0) {
          held[i] = total;
        } else {
          total.store(total_at(i));
        }
      });
    });
  }
  unrolled<kHeld>([&](int i) { held[i].store(total_at(i)); });
}

// The kernel for `rows` rows, at most kPanelTileRows, on a panel as it is stored.
template <class Dot, class Block>
auto panel_kernel(int64_t rows) {
  static constexpr auto kKernels = []<int... Row>(std::integer_sequence<int, Row...>) {
    return std::array{multiply_tile<Dot, Row + 1, PackedPanel<Dot, Block>>...};
  }(std::make_integer_sequence<int, kPanelTileRows>{});
  return kKernels[rows - 1];
}

}  // namespace rt::cpu::RT_ISA
