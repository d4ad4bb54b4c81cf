// The innermost loop of a quantized matmul: a few rows of the input times a strip of the weights.
//
// A strip is one panel, or two where a panel is a single vector. A block's products are summed
// exactly, in integers, and then scaled and added to float totals, [rows][kStripWidth]. So kernels
// whose inputs have as many bits give the same results, whatever their tile.
//
// Many rows take a strip that was unpacked for them. A few take a panel at a time, as it is stored.
#pragma once

#include <array>

#include "cpu/quantized/activations.h"
#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

inline constexpr int kPanelVectors = quantized::kPanelRows / Vec<float>::kLanes;
inline constexpr int kStripVectors = std::max(2, kPanelVectors);
inline constexpr int kStripPanels = kStripVectors / kPanelVectors;
inline constexpr int kStripWidth = kStripVectors * Vec<float>::kLanes;

inline constexpr int kMostTileRows = 8;
// Unpacking in registers leaves this many for the sums of each of a panel's vectors.
inline constexpr int kPanelTileSums =
    std::clamp((kVectorRegisters - 3) / kPanelVectors - 2, 2, kMostTileRows);

inline constexpr int kCacheLine = 64;

// The weights to fetch while others are multiplied: `pace` bytes with each block, from `next` on.
// At `end` they go on `jump` bytes further.
struct Upcoming {
  uintptr_t next, end, jump;
  int64_t pace;
};

// A strip as it is stored, from some block on.
struct PackedStrip {
  const uint32_t* panels[kStripPanels];
  const quantized::Format* format;
};

struct UnpackedStrip {
  const std::byte* blocks;
  bool has_offsets;
  // The packed weights that come next, of which `pace` bytes are fetched with each block.
  const char* upcoming[kStripPanels];
  int64_t pace;
};

// For one integer dot product and one width of the weights' codes.
struct MicroKernel {
  InputPacking packing;

  // The tile of an unpacked strip, which is always whole.
  int tile_rows;
  int64_t unpacked_block_bytes;
  void (*unpack)(std::byte* target, const PackedStrip& strip, int64_t blocks);
  void (*multiply_strip)(float* totals, Activations input, const UnpackedStrip& strip,
                         int64_t blocks);

  // Element i takes i + 1 of the packing's groups of rows, up to `panel_groups`.
  using MultiplyPanel = void (*)(float* totals, Activations input, const uint32_t* panel,
                                 const quantized::Format& format, const Upcoming& upcoming,
                                 int64_t blocks);
  int panel_groups;
  std::array<MultiplyPanel, kMostTileRows> multiply_panel;
};

// For `rows` rows of input times a matrix of `weights` elements. Those that it gives for one number
// of rows have the same packing and tile, if their inputs have as many bits.
const MicroKernel& micro_kernel_for(const quantized::Format& format, int64_t weights, int64_t rows);

}  // namespace rt::cpu::RT_ISA
