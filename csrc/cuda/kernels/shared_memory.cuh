// Dynamic shared memory, and copies into it. The emulation has a file of this name in its place.
#pragma once

#include "cuda/kernels/launch.cuh"

namespace rt::cuda {

// The address is hidden from the compiler, which would otherwise work it out again at every use.
RT_DEVICE char* dynamic_shared_memory(uint32_t offset) {
  extern __shared__ uint4 dynamic_shared[];
  uint32_t address = __cvta_generic_to_shared(dynamic_shared) + offset;
  asm volatile("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// Starts to copy 4, 8 or 16 aligned bytes, which need no register on their way. Unless they are
// `Reused`, they pass by the L1 cache, which only 16 bytes can do.
template <int Bytes, bool Reused = true>
RT_DEVICE void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  const uint32_t target = __cvta_generic_to_shared(shared);
  const size_t source = __cvta_generic_to_global(global);
  if constexpr (Reused || Bytes < 16) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(Bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
  }
#else
  memcpy(__builtin_assume_aligned(shared, Bytes), __builtin_assume_aligned(global, Bytes), Bytes);
#endif
}

// Afterwards the calling thread, and no other, may read what it has copied.
RT_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace rt::cuda
