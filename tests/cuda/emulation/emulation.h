// What tests may set and read of the emulated machine.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace rt::emulation {

// Small, so that small tensors reach every launch geometry.
inline constexpr int kGpus = 2, kMultiprocessors = 2, kThreadsPerMultiprocessor = 2048;
inline constexpr size_t kMemoryBytes = 512 << 20, kBlockSharedBytes = 99 << 10;

inline int driver_version = CUDART_VERSION;
inline bool has_kernel_image = true;
inline int64_t launches = 0, device_waits = 0, pinned_bytes = 0;

// What a kernel did wrong. As on a GPU, every later call fails; unlike there, a test may clear it.
inline std::string fault;

inline int64_t blocks_started = 0, async_copies = 0;

// Runs `thread` once for each thread of the block `blockIdx`.
void run_block(unsigned threads, const std::function<void()>& thread);

}  // namespace rt::emulation
