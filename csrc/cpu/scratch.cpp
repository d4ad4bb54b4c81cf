#include "cpu/scratch.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "core/error.h"
#include "core/sanitizer.h"
#include "cpu/device.h"
#include "cpu/host_memory.h"

namespace rt::cpu {
namespace {

// Blocks that are not kept have their exact size.
constexpr size_t kLargestKept = kSanitized ? 0 : 4 << 20;

std::atomic<int64_t> pushes_until_failure = 0;

bool failure_is_due() {
  int64_t left = pushes_until_failure.load(std::memory_order_relaxed);
  while (left > 0 && !pushes_until_failure.compare_exchange_weak(left, left - 1)) continue;
  return left == 1;
}

[[noreturn, gnu::cold]] void run_out(size_t bytes, const char* note = "") {
  throw OutOfMemory(message("out of memory on cpu: asked for ", bytes, " bytes of scratch", note));
}

void* acquire(size_t bytes) {
  if (void* data = HostMemory().acquire(bytes)) return data;
  device().empty_cache();
  if (void* data = HostMemory().acquire(bytes)) return data;
  run_out(bytes);
}

class ScratchStack {
 public:
  ~ScratchStack() {
    for (Block& block : blocks_) release(block);
  }

  void* push(size_t bytes) {
    if (failure_is_due()) run_out(bytes, " (an injected failure)");
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_];
    if (!block.data || block.bytes < bytes) {
      release(block);
      bytes = bytes <= kLargestKept ? std::bit_ceil(std::max<size_t>(bytes, 64)) : bytes;
      block = {acquire(bytes), bytes};
    }
    ++used_;
    return block.data;
  }

  void pop() {
    Block& block = blocks_[--used_];
    if (block.bytes > kLargestKept) release(block);
  }

 private:
  struct Block {
    void* data = nullptr;
    size_t bytes = 0;
  };

  static void release(Block& block) {
    if (block.data) HostMemory().release(block.data, block.bytes);
    block = {};
  }

  std::vector<Block> blocks_;
  size_t used_ = 0;
};

thread_local ScratchStack stack;

}  // namespace

void* push_scratch(size_t bytes) { return stack.push(bytes); }
void pop_scratch() { stack.pop(); }
int64_t fail_scratch(int64_t nth) { return pushes_until_failure.exchange(nth); }

}  // namespace rt::cpu
