#pragma once

#include "cpu/quantized/panel.h"

namespace rt::cpu::RT_ISA {

// values[col * pitch + row] = a block's weights, clamped to `limit`.
template <int Bits>
void decode_block(float* values, int64_t pitch, const quantized::Block& block, float limit) {
  using namespace quantized;
  using V = Vec<float>;
  // With float32 scales, a zero point that had become an offset would have been rounded.
  Format stored = block.format;
  const bool subtracts = stored.offsets == Offsets::ZeroPoints;
  if (subtracts) stored.offsets = Offsets::Added;
  for (int row = 0; row < kPanelRows; row += V::kLanes) {
    const Factors factors = load_factors<Bits>(block.words, stored, row);
    const Factors first = subtracts ? Factors{1, -factors.offsets} : factors;
    const V then = subtracts ? factors.scales : V(1);
    for (int col = 0; col < kBlockCols; ++col) {
      const V value = load_weights<Bits>(block.words, first, row, col) * then;
      max(V(-limit), min(V(limit), value)).store(values + col * pitch + row);
    }
  }
}

}  // namespace rt::cpu::RT_ISA
