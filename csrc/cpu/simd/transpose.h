#pragma once

#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

// The side of the squares that transpose_square moves: 16 bytes, twice over where vectors allow.
template <class T>
inline constexpr int kSquareSide = (sizeof(T) >= 4 && kVectorBytes >= 32 ? 32 : 16) / sizeof(T);

// target[i * target_stride + j] = source[j * source_stride + i]
//
// Interleaving rows i and i + n/2, log2(n) times over, transposes n rows of n elements. That is
// cheap only within 16-byte groups, so a wider row is loaded as two groups from different rows.
template <class T>
RT_INLINE void transpose_square(T* target, int64_t target_stride, const T* source,
                                int64_t source_stride) {
  constexpr int kSide = kSquareSide<T>, kGroup = 16 / sizeof(T);
  using Row = RawVector<T, kSide>;
  using Lanes = std::make_integer_sequence<int, kSide>;
  const auto load = [](const T* at) __attribute__((always_inline)) {
    RawVector<T, kGroup> group;
    std::memcpy(&group, at, sizeof(group));
    return group;
  };
  const auto join = []<int... Lane>(auto a, auto b, std::integer_sequence<int, Lane...>) {
#if defined(__AVX2__)
    // Spelled out because GCC turns the shuffle into a detour through the stack.
    if constexpr (kSide > kGroup) {
      return reinterpret_cast<Row>(
          _mm256_set_m128(reinterpret_cast<__m128>(b), reinterpret_cast<__m128>(a)));
    } else
#endif
      return __builtin_shufflevector(a, b, Lane...);
  };
  const auto interleave = []<int Half, int... Lane>(Row a, Row b, std::integral_constant<int, Half>,
                                                    std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(
        a, b,
        (Lane / kGroup * kGroup + Half * kGroup / 2 + Lane % kGroup / 2 + Lane % 2 * kSide)...);
  };

#pragma GCC unroll 2
  for (int first = 0; first < kSide; first += kGroup) {
    Row rows[kGroup], next[kGroup];
#pragma GCC unroll 16
    for (int i = 0; i < kGroup; ++i) {
      const T* at = source + i * source_stride + first;
      rows[i] = join(load(at), load(at + (kSide - kGroup) * source_stride), Lanes{});
    }
#pragma GCC unroll 4
    for (int round = 1; round < kGroup; round *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kGroup / 2; ++i) {
        const Row a = rows[i], b = rows[i + kGroup / 2];
        next[2 * i] = interleave(a, b, std::integral_constant<int, 0>{}, Lanes{});
        next[2 * i + 1] = interleave(a, b, std::integral_constant<int, 1>{}, Lanes{});
      }
#pragma GCC unroll 16
      for (int i = 0; i < kGroup; ++i) rows[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kGroup; ++i) {
      std::memcpy(target + (first + i) * target_stride, &rows[i], sizeof(Row));
    }
  }
}

}  // namespace rt::cpu::RT_ISA
