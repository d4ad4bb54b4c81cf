// The instructions that are written as PTX. The emulation has a file of this name in their place.
#pragma once

#include "cuda/kernels/launch.cuh"

namespace rt::cuda {

// They need sm_80. In a build that includes an older GPU, no kernel that uses them may be launched.
inline constexpr bool kHasTensorCores = std::min({__CUDA_ARCH_LIST__}) >= 800;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define RT_PTX(...) __trap()
#else
#define RT_PTX(...) asm volatile(__VA_ARGS__)
#endif

// d[16, 8] += a[16, 16] @ b[16, 8], by a whole warp. A word of `a` or `b` holds two neighbours
// along the depth. With g = lane / 4 and t = lane % 4, a lane has
//
//   a[i]: row g + 8 * (i % 2), from depth 2 * t + 8 * (i / 2)
//   b[i]: column g,            from depth 2 * t + 8 * i
//   d[i]: row g + 8 * (i / 2), column 2 * t + i % 2
template <class Half>
RT_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define RT_MMA(type)                                                                          \
  RT_PTX("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                               \
         ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(d[0]), \
         "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),     \
         "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Half, Float16>) {
    RT_MMA("f16");
  } else {
    RT_MMA("bf16");
  }
#undef RT_MMA
}

// a + b, for the two halves in a word. sm_80 adds bfloat16 only as a * 1 + b.
template <class Half>
RT_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  uint32_t result = 0;
  if constexpr (std::is_same_v<Half, Float16>) {
    RT_PTX("add.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    RT_PTX("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(0x3f803f80), "r"(b));
  }
  return result;
}

#undef RT_PTX

}  // namespace rt::cuda
