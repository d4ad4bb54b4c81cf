// The two 16-bit float formats. They are storage only: arithmetic happens in float.
#pragma once

#include <bit>
#include <cstdint>

namespace rt {

// The upper half of a float.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value);
    const uint32_t ties_to_even = 0x7fff + ((wide >> 16) & 1);
    bits = value != value ? 0x7fc0 : (wide + ties_to_even) >> 16;
  }
  constexpr operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// IEEE 754 binary16: 5 bits of exponent, biased by 15, and 10 of fraction.
struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(float value) {
    const uint32_t wide = std::bit_cast<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffff;
    const float magnitude = std::bit_cast<float>(size);
    // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are: the addition does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff;
    const uint32_t normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
    const uint32_t beyond = value != value ? 0x7e00 : 0x7c00;
    bits = ((wide >> 16) & 0x8000) | (magnitude < 65520.0f ? finite : beyond);
  }
  constexpr operator float() const {
    const uint32_t size = bits & 0x7fff;
    const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<int32_t>(size) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 2 * kRebias : kRebias);
    return std::bit_cast<float>((size < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

}  // namespace rt
