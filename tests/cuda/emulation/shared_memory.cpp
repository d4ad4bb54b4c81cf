// Dynamic shared memory. A block finds it full of NaNs, and copies arrive only when waited for.
#include "cuda/kernels/shared_memory.cuh"

#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "emulation.h"

namespace rt::emulation {
namespace {

struct Copy {
  void* shared;
  const void* global;
  size_t bytes;
};

struct Shared {
  std::map<std::pair<int, const void*>, size_t> allowed;  // For each GPU and kernel.
  std::vector<char> memory;
  int64_t block = -1;
  std::vector<Copy> pending[1024];
};
Shared& state = *new Shared;

size_t& allowance(const void* kernel) {
  int gpu = 0;
  cudaGetDevice(&gpu);
  return state.allowed.try_emplace({gpu, kernel}, 48 << 10).first->second;
}

}  // namespace

cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  if (size_t(bytes) > kBlockSharedBytes) return cudaErrorInvalidValue;
  allowance(kernel) = bytes;
  return cudaSuccess;
}

size_t allowed_shared_bytes(const void* kernel) { return allowance(kernel); }

void enter_thread(size_t shared_bytes) {
  state.pending[threadIdx.x].clear();
  if (std::exchange(state.block, blocks_started) == blocks_started) return;
  state.memory = std::vector<char>(shared_bytes, -1);  // Of that size, for AddressSanitizer.
}

void copy_async(void* shared, const void* global, size_t bytes) {
  const size_t offset = static_cast<char*>(shared) - state.memory.data();
  if (offset >= state.memory.size() || (offset | reinterpret_cast<uintptr_t>(global)) % bytes) {
    fault = "an asynchronous copy is misaligned or out of bounds";
    return;
  }
  ++async_copies;
  state.pending[threadIdx.x].push_back({shared, global, bytes});
}

}  // namespace rt::emulation

using rt::emulation::state;

char* rt::cuda::dynamic_shared_memory(uint32_t offset) { return state.memory.data() + offset; }

void rt::cuda::wait_for_copies() {
  for (const auto [shared, global, bytes] : state.pending[threadIdx.x]) {
    std::memcpy(shared, global, bytes);
  }
  state.pending[threadIdx.x].clear();
}
