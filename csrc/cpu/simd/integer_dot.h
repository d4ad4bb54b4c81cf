// Integer dot products, each described so that one micro-kernel can be built on any of them.
//
// A lane belongs to one row of the weights. In one `add`, it meets kDepth columns of each of kRows
// rows of the input, whose integers have kInputBits bits:
//
//   Weights        those columns of the weights, in registers
//   Sums           the accumulator, which `start` makes from a first value for each lane
//   add(s, w, x)   s + w . x, where x points to the input's words
//   total(s, row)  one row's sums, a lane each
//
// Up to 32 columns are summed exactly: nothing saturates. It takes kChains independent sums to keep
// the multipliers busy. The extensions are written in assembly and chosen at run time, which spares
// them an ISA each.
#pragma once

#include <cstddef>

#include "cpu/processor.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {

using Words = Vec<int32_t>;

// For words with several uses, which GCC would otherwise read from memory again for each.
// With only 16 registers, that is the better choice.
RT_INLINE Words load_once(const uint32_t* source) {
  Words words = Words::load(reinterpret_cast<const int32_t*>(source));
#if defined(__AVX512F__)
  asm("" : "+v"(words.raw));
#endif
  return words;
}

// Stores the low byte of each lane.
RT_INLINE void store_low_bytes(Words words, std::byte* target) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_cvtepi32_epi8(reinterpret_cast<__m512i>(words.raw));
#elif defined(RT_X86) && defined(__AVX2__)
  const __m256i gathered =
      _mm256_shuffle_epi8(reinterpret_cast<__m256i>(words.raw), _mm256_set1_epi32(0x0c080400));
  const int64_t bytes = _mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1)));
#elif defined(__aarch64__)
  const int8x16_t all = vreinterpretq_s8_s32(words.raw), even = vuzp1q_s8(all, all);
  const int32_t bytes = vreinterpretq_s32_s8(vuzp1q_s8(even, even))[0];
#else
  const auto bytes = __builtin_convertvector(words.raw, RawVector<int8_t, Words::kLanes>);
#endif
  std::memcpy(target, &bytes, sizeof(bytes));
}

enum class Signs { Signed, Unsigned, Either };

// What most have in common: a lane of the weights times one word of the input, into that lane.
template <int InputBits, Signs WeightSigns>
struct LaneDot {
  static constexpr int kInputBits = InputBits, kDepth = 32 / InputBits, kRows = 1, kChains = 1;
  static constexpr int kMostWeightBits = 8;
  static constexpr Signs kWeightSigns = WeightSigns;
  using Weights = Words;
  using Sums = Words;

  static RT_INLINE Sums start(Words first) { return first; }
  static RT_INLINE Words total(Sums sums, int) { return sums; }
  static bool is_available() { return true; }
};

// Two 16-bit weights in a lane. Every processor has this one.
struct PairDot : LaneDot<16, Signs::Either> {
  static RT_INLINE Words add(Words sum, Words a, const int32_t* input) {
    const Words b = *input;
#if defined(RT_X86)
    using Raw = RawVector<long long>;
    sum = sum + reinterpret_cast<Words::Raw>(RT_X86(madd, epi16)(reinterpret_cast<Raw>(a.raw),
                                                                 reinterpret_cast<Raw>(b.raw)));
    asm("" : "+v"(sum.raw));  // Otherwise GCC regroups a chain of sums, and runs out of registers.
    return sum;
#elif defined(__aarch64__)
    const int16x8_t x = vreinterpretq_s16_s32(a.raw), y = vreinterpretq_s16_s32(b.raw);
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
    return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  }
};

template <class... Dots>
struct DotList {};

#if defined(__AVX2__)
// 4-bit weights, one in each byte, are summed in 16 bits: 16 * 15 * 127 fits.
struct NibbleDot : LaneDot<8, Signs::Unsigned> {
  static constexpr int kMostWeightBits = 4;

  static RT_INLINE Words add(Words sum, Words a, const int32_t* input) {
    using Halves = Vec<int16_t>;
    const Halves x = bit_cast<int16_t>(a), y = bit_cast<int16_t>(Words(*input));
#if defined(RT_X86)
    using Raw = RawVector<long long>;
    const Halves pairs = reinterpret_cast<Halves::Raw>(
        RT_X86(maddubs, epi16)(reinterpret_cast<Raw>(x.raw), reinterpret_cast<Raw>(y.raw)));
    sum = bit_cast<int32_t>(bit_cast<int16_t>(sum) + pairs);
    asm("" : "+v"(sum.raw));  // As in PairDot.
    return sum;
#else
    return bit_cast<int32_t>(bit_cast<int16_t>(sum) + (x & 15) * (y << 8 >> 8) +
                             (x >> 8) * (y >> 8));
#endif
  }
  static RT_INLINE Words total(Words sums, int) {
    const int32_t ones = 0x10001;
    return PairDot::add(0, sums, &ones);
  }
};
#endif

#if defined(RT_X86) && defined(__AVX2__)
#if defined(__AVX512F__)
#define RT_VNNI(name, sum, a, b) asm(name " %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw))
#else
#define RT_VNNI(name, sum, a, b) \
  asm("%{vex%} " name " %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw))
#endif

template <int InputBits>
struct VnniDot : LaneDot<InputBits, InputBits == 8 ? Signs::Unsigned : Signs::Either> {
  static constexpr int kChains = InputBits == 8 ? 2 : 8;

  static RT_INLINE Words add(Words sum, Words a, const int32_t* input) {
    const Words b = *input;
    if constexpr (InputBits == 8) RT_VNNI("vpdpbusd", sum, a, b);
    if constexpr (InputBits == 16) RT_VNNI("vpdpwssd", sum, a, b);
    return sum;
  }
#if defined(__AVX512F__)
  // For an input that only one vector needs: the broadcast then costs no instruction of its own.
  static RT_INLINE Words add_once(Words sum, Words a, const int32_t* input) {
    if constexpr (InputBits == 8) {
      asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "m"(*input));
    } else {
      asm("vpdpwssd %2%{1to16%}, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "m"(*input));
    }
    return sum;
  }
#endif
  static bool is_available() {
    return kVectorBytes == 64 ? processor().avx512_vnni : processor().avx_vnni;
  }
};
#undef RT_VNNI

// Among those with as many input bits, the fastest comes first.
using IntegerDots = DotList<VnniDot<8>, NibbleDot, VnniDot<16>, PairDot>;

#elif defined(__aarch64__)
struct WordsPair {
  Words first, second;
};

// NEON dotprod.
struct ByteDot : LaneDot<8, Signs::Signed> {
  static RT_INLINE Words add(Words sum, Words a, const int32_t* input) {
    const Words b = *input;
#if !defined(__ARM_FEATURE_DOTPROD)
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(a.raw), "w"(b.raw));
    return sum;
#else
    return vdotq_s32(sum.raw, vreinterpretq_s8_s32(a.raw), vreinterpretq_s8_s32(b.raw));
#endif
  }
  static bool is_available() { return processor().dotprod; }
};

// The same on 16-bit integers, which are 256 * high + low: a word of each.
struct SplitByteDot : ByteDot {
  static constexpr int kInputBits = 16;
  using Sums = WordsPair;

  static RT_INLINE Sums start(Words first) { return {0, first}; }
  static RT_INLINE Sums add(Sums sums, Words a, const int32_t* input) {
    return {ByteDot::add(sums.first, a, input), ByteDot::add(sums.second, a, input + 1)};
  }
  static RT_INLINE Words total(Sums sums, int) { return (sums.first << 8) + sums.second; }
};

// NEON i8mm: two rows of the input times two of the weights, over 8 columns, give a 2x2 square.
struct MatrixDot : LaneDot<8, Signs::Signed> {
  static constexpr int kDepth = 8, kRows = 2;
  using Weights = WordsPair;
  using Sums = WordsPair;

  // From the first four columns and the last four.
  static RT_INLINE Weights join(Words first, Words last) {
    return {vzip1q_s32(first.raw, last.raw), vzip2q_s32(first.raw, last.raw)};
  }
  static RT_INLINE Sums start(Words zero) { return {zero, zero}; }
  static RT_INLINE Sums add(Sums sums, Weights weights, const int32_t* input) {
    const Words rows = Words::load(input);
    return {square(sums.first, rows, weights.first), square(sums.second, rows, weights.second)};
  }
  static RT_INLINE Words total(Sums sums, int row) {
    const Words::Raw a = sums.first.raw, b = sums.second.raw;
    return row == 0 ? __builtin_shufflevector(a, b, 0, 1, 4, 5)
                    : __builtin_shufflevector(a, b, 2, 3, 6, 7);
  }
  static bool is_available() { return processor().i8mm; }

 private:
  static RT_INLINE Words square(Words sum, Words rows, Words weights) {
#if !defined(__ARM_FEATURE_MATMUL_INT8)
    asm(".arch armv8.2-a+dotprod+i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(rows.raw), "w"(weights.raw));
    return sum;
#else
    return vmmlaq_s32(sum.raw, vreinterpretq_s8_s32(rows.raw), vreinterpretq_s8_s32(weights.raw));
#endif
  }
};

// 4-bit weights, one in each byte, are summed in 16 bits: a sum for each byte of the vector.
struct NibbleDot : LaneDot<8, Signs::Signed> {
  static constexpr int kMostWeightBits = 4;
  struct Sums {
    int16x8_t low, high;
  };

  static RT_INLINE Sums start(Words zero) {
    return {vreinterpretq_s16_s32(zero.raw), vreinterpretq_s16_s32(zero.raw)};
  }
  static RT_INLINE Sums add(Sums sums, Words a, const int32_t* input) {
    const int8x16_t x = vreinterpretq_s8_s32(a.raw), y = vreinterpretq_s8_s32(vld1q_dup_s32(input));
    return {vmlal_s8(sums.low, vget_low_s8(x), vget_low_s8(y)), vmlal_high_s8(sums.high, x, y)};
  }
  static RT_INLINE Words total(Sums sums, int) {
    return vpaddq_s32(vpaddlq_s16(sums.low), vpaddlq_s16(sums.high));
  }
};

using IntegerDots = DotList<MatrixDot, ByteDot, NibbleDot, SplitByteDot, PairDot>;

#elif defined(__AVX2__)
using IntegerDots = DotList<NibbleDot, PairDot>;
#else
// SSE2 multiplies bytes no faster than pairs.
using IntegerDots = DotList<PairDot>;
#endif

}  // namespace rt::cpu::RT_ISA
