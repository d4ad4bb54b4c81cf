// Vectors read from a packed matrix. Each lane belongs to one of a panel's rows.
#pragma once

#include "common/quantized.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {

struct Factors {
  Vec<float> scales, offsets;
};

// Of the rows from `row` on. The branches go the same way for a whole matrix, and cost little.
template <int Bits>
RT_INLINE Factors load_factors(const uint32_t* block, const quantized::Format& format, int row) {
  constexpr int kRows = quantized::kPanelRows;
  Factors factors{0, 0};
  const auto load = [&]<class Stored>(Stored) __attribute__((always_inline)) {
    const Stored* const first = reinterpret_cast<const Stored*>(block + kRows * Bits) + row;
    factors.scales = load_widened(first);
    if (format.has_offsets()) factors.offsets = load_widened(first + kRows);
  };
  if (format.factors == DType::BFloat16) [[likely]] {
    load(BFloat16{});
  } else {
    format.factors == DType::Float16 ? load(Float16{}) : load(float{});
  }
  if (format.offsets == quantized::Offsets::ZeroPoints) [[unlikely]] {
    factors.offsets = -factors.offsets * factors.scales;
  }
  return factors;
}

// The weights in one column of a block.
template <int Bits>
RT_INLINE Vec<float> load_weights(const uint32_t* block, const Factors& factors, int row, int col) {
  using namespace quantized;
  const auto words = Vec<uint32_t>::load(block + word_of(Bits, col) * kPanelRows + row);
  const auto stored = bit_cast<int32_t>(words >> shift_of(Bits, col) & ((1 << Bits) - 1));
  return convert<float>(stored - code_bias(Bits)) * factors.scales + factors.offsets;
}

}  // namespace rt::cpu::RT_ISA
