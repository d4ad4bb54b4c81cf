// Integer dot products within 32-bit lanes. All are exact: none saturates.
//
// The extensions are written in assembly and chosen at run time, which spares them an ISA each.
#pragma once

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

// Each `add` gives sum + a . b, where a lane of `a` and `b` holds kElements signed integers.
// It takes kChains independent sums to keep the multipliers busy.
struct PairDot {
  static constexpr int kElements = 2, kChains = 1;

  static RT_INLINE Words add(Words sum, Words a, Words b) {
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

#if defined(RT_X86) && defined(__AVX2__)
// VNNI.
struct ExtensionDot {
  static constexpr int kElements = 2, kChains = 8;

  static RT_INLINE Words add(Words sum, Words a, Words b) {
#if defined(__AVX512F__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#endif
    return sum;
  }
#if defined(__AVX512F__)
  // The same with `b` in every lane, which costs no instruction of its own.
  static RT_INLINE Words add(Words sum, Words a, const int32_t& b) {
    asm("vpdpwssd %2%{1to16%}, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "m"(b));
    return sum;
  }
#endif
  static bool is_available() {
    return kVectorBytes == 64 ? processor().avx512_vnni : processor().avx_vnni;
  }
};
#elif defined(__aarch64__)
// NEON dotprod.
struct ExtensionDot {
  static constexpr int kElements = 4, kChains = 1;

  static RT_INLINE Words add(Words sum, Words a, Words b) {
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
#else
struct ExtensionDot : PairDot {
  static constexpr bool is_available() { return false; }
};
#endif

// Calls `function.operator()<Dot>()` with the fastest dot product that this processor has.
template <class Function>
void with_integer_dot(const Function& function) {
  if constexpr (!std::is_base_of_v<PairDot, ExtensionDot>) {
    if (ExtensionDot::is_available()) return function.template operator()<ExtensionDot>();
  }
  function.template operator()<PairDot>();
}

}  // namespace rt::cpu::RT_ISA
