// The instruction set that this translation unit is built for.
//
// Everything in the subfolders of cpu/ is compiled once per ISA, inside the namespace
// rt::cpu::RT_ISA, so that the linker never merges two ISAs' code.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef RT_ISA
#error "RT_ISA must name the instruction set, as CMakeLists.txt does"
#endif

#define RT_INLINE inline __attribute__((always_inline))

namespace rt::cpu::RT_ISA {

#if defined(__AVX512F__) || defined(RT_EMULATE_AVX512)
inline constexpr int kVectorBytes = 64;
inline constexpr int kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
inline constexpr int kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 16;
#endif

// Without it, fma() rounds twice.
#if defined(__FMA__) || defined(__aarch64__)
inline constexpr bool kHasFusedMultiplyAdd = true;
#else
inline constexpr bool kHasFusedMultiplyAdd = false;
#endif

}  // namespace rt::cpu::RT_ISA
