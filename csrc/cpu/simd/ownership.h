#pragma once

#include "cpu/simd/isa.h"

namespace rt::cpu::RT_ISA {

// Fetches a line that is about to be written. Unlike `prefetch`, it also takes the line from the
// other cores that have read it, which the store would otherwise wait for.
RT_INLINE void prefetch_for_writing(const void* address) {
#if defined(__AVX2__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // The builtin would need a flag of its own.
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace rt::cpu::RT_ISA
