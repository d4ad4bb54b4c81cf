// Stands in for the file of this name in csrc.
#pragma once

#include "cuda/kernels/launch.cuh"

namespace rt::emulation {
void copy_async(void* shared, const void* global, size_t bytes);
}

namespace rt::cuda {

char* dynamic_shared_memory(uint32_t offset);
void wait_for_copies();

template <int Bytes, bool Reused = true>
void copy_async(void* shared, const void* global) {
  emulation::copy_async(shared, global, Bytes);
}

}  // namespace rt::cuda
