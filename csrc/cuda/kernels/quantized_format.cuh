// The formats of common/quantized.h, as constants for a kernel's loops.
#pragma once

#include "common/quantized.h"
#include "cuda/kernels/pack.cuh"

namespace rt::cuda {

inline int number_of(const quantized::Format& format) { return &format - quantized::kFormats; }

template <int Number>
struct KnownFormat {
  static constexpr quantized::Format kRow = quantized::kFormats[Number];
  static constexpr bool kHasOffsets = kRow.has_offsets();
  static constexpr bool kHasZeroPoints = kRow.offsets == quantized::Offsets::ZeroPoints;
  static constexpr int kBits = kRow.bits, kWords = kRow.block_words();
  static constexpr int kScalesAt = kRow.scales_at(), kOffsetsAt = kRow.offsets_at();
  using Factor =
      std::conditional_t<kRow.factors == DType::Float32, float,
                         std::conditional_t<kRow.factors == DType::Float16, Float16, BFloat16>>;

  // From the word that has them, the stored codes of four columns as bytes. `col` is the first.
  static RT_DEVICE uint32_t four_codes(uint32_t word, uint32_t col) {
    return kBits == 8 ? word : word >> quantized::shift_of(kBits, col) & 0x0f0f0f0f;
  }
};

inline constexpr int kFormatCount = std::size(quantized::kFormats);

// Calls `function.operator()<KnownFormat<number>>()`. One kernel thus serves every format, and
// layers of several in one launch.
template <int Number = 0, class Function>
RT_DEVICE void with_format(int number, const Function& function) {
  if constexpr (Number + 1 < kFormatCount) {
    if (number != Number) return with_format<Number + 1>(number, function);
  }
  function.template operator()<KnownFormat<Number>>();
}

}  // namespace rt::cuda
