#include "cpu/scratch.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "core/error.h"
#include "core/sanitizer.h"
#include "cpu/host_memory.h"

namespace rt::cpu {
namespace {

// Blocks that are not kept have their exact size.
constexpr size_t kLargestKept = kSanitized ? 0 : 4 << 20;

class ScratchStack {
 public:
  ~ScratchStack() {
    for (Block& block : blocks_) release(block);
  }

  void* push(size_t bytes) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_];
    if (!block.data || block.bytes < bytes) {
      release(block);
      bytes = bytes <= kLargestKept ? std::bit_ceil(std::max<size_t>(bytes, 64)) : bytes;
      block = {HostMemory().acquire(bytes), bytes};
      if (!block.data)
        throw OutOfMemory(message("out of memory on cpu: asked for ", bytes, " bytes"));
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

}  // namespace rt::cpu
