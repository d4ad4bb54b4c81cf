// Integers that compare as torch's sort compares floats: the zeros tie, and NaNs tie at the top.
#pragma once

#include <bit>

#include "cpu/simd/lane_bits.h"

namespace rt::cpu::RT_ISA {

using Keys = Vec<int32_t>;

inline constexpr int32_t kNaNKey = 0x7f800001;

// `sign` is -1 to reverse the order, and otherwise 1.
RT_INLINE Keys keys_of(Vec<float> x, int32_t sign) {
  const Keys bits = bit_cast<int32_t>(x), size = bits & INT32_MAX;
  const Keys keys = select(size >= kNaNKey, Keys(kNaNKey), select(bits < 0, -size, size));
  return sign < 0 ? -keys : keys;
}

RT_INLINE int32_t key_of(float x, int32_t sign) {
  const int32_t bits = std::bit_cast<int32_t>(x), size = bits & INT32_MAX;
  return sign * (size >= kNaNKey ? kNaNKey : bits < 0 ? -size : size);
}

// The inverse, for keys that name one float.
RT_INLINE Vec<float> floats_of(Keys keys, int32_t sign) {
  return bit_cast<float>(abs(keys) | ((sign < 0 ? -keys : keys) & INT32_MIN));
}

RT_INLINE Keys::Mask name_several_floats(Keys keys) { return (keys == 0) | (abs(keys) == kNaNKey); }

// An element of a row. The smaller key comes first.
struct Entry {
  int32_t key, index;

  friend bool operator<(Entry a, Entry b) { return a.key < b.key; }
};

}  // namespace rt::cpu::RT_ISA
