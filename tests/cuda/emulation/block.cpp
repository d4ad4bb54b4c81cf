// A block's threads, as fibers. Each runs until it must wait at a barrier or a shuffle, and each
// warp as far as it can before the next one starts. Blocks alternate between ascending and
// descending order. So a missing barrier gives wrong results, and a divergent one is reported.
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "emulation.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

namespace rt::emulation {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class State { Ready, AtShuffle, AtBarrier, Finished };

struct Fiber {
  ucontext_t context;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* sanitizer_state = nullptr;
};

struct Thread {
  State state;
  Fiber* fiber;  // Null until it starts.
  uint32_t offered, received;
  unsigned distance;
};

struct Block {
  Fiber scheduler;
  std::vector<Fiber*> idle;  // Never freed.
  Thread threads[kMostThreads];
  const std::function<void()>* body;
  bool descending = false;
};
Block& block = *new Block;

void arrive([[maybe_unused]] Fiber& fiber) {
#ifdef __SANITIZE_ADDRESS__
  const bool from_scheduler = &fiber != &block.scheduler;
  __sanitizer_finish_switch_fiber(fiber.sanitizer_state,
                                  from_scheduler ? &block.scheduler.stack : nullptr,
                                  from_scheduler ? &block.scheduler.stack_bytes : nullptr);
#endif
}

// Not swapcontext, at which AddressSanitizer forgets the bounds of the arrays on the stack.
[[gnu::noinline]] void switch_fibers(Fiber& from, Fiber& to) {
  volatile bool resumed = false;
  getcontext(&from.context);
  if (resumed) return arrive(from);
  resumed = true;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(&from.sanitizer_state, to.stack, to.stack_bytes);
#endif
  setcontext(&to.context);
}

void wait(State state) {
  Thread& thread = block.threads[threadIdx.x];
  thread.state = state;
  switch_fibers(*thread.fiber, block.scheduler);
}

// Most threads never wait. Then their fiber goes straight on to the warp's next one.
void fiber_main() {
  Fiber& fiber = *block.threads[threadIdx.x].fiber;
  arrive(fiber);
  while (true) {
    (*block.body)();
    block.threads[threadIdx.x].state = State::Finished;
    const unsigned next = threadIdx.x + (block.descending ? -1 : 1);
    if (next / kWarp == threadIdx.x / kWarp && !block.threads[next].fiber) {
      block.threads[threadIdx.x = next].fiber = &fiber;
    } else {
      block.idle.push_back(&fiber);
      switch_fibers(fiber, block.scheduler);
    }
  }
}

Fiber* take_fiber() {
  if (!block.idle.empty()) {
    Fiber* fiber = block.idle.back();
    block.idle.pop_back();
    return fiber;
  }
  static auto& all = *new std::vector<Fiber*>;  // A stuck fiber is not a leak.
  all.push_back(new Fiber);
  getcontext(&all.back()->context);
  Fiber* fiber = all.back();
  fiber->stack = fiber->context.uc_stack.ss_sp = new char[kStackBytes];
  fiber->stack_bytes = fiber->context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber->context, fiber_main, 0);
  return fiber;
}

unsigned count_in(State state, const Thread* threads, unsigned count) {
  return std::ranges::count(threads, threads + count, state, &Thread::state);
}

unsigned in_order(unsigned index, unsigned count) {
  return block.descending ? count - 1 - index : index;
}

void run_warp(unsigned first) {
  Thread* lanes = block.threads + first;
  while (true) {
    for (unsigned i = 0; i < kWarp; ++i) {
      Thread& thread = block.threads[threadIdx.x = first + in_order(i, kWarp)];
      if (thread.state != State::Ready) continue;
      if (!thread.fiber) thread.fiber = take_fiber();
      switch_fibers(block.scheduler, *thread.fiber);
    }
    const unsigned shuffling = count_in(State::AtShuffle, lanes, kWarp);
    if (shuffling > 0 && shuffling < kWarp) fault = "only part of a warp reached a shuffle";
    if (shuffling < kWarp) return;
    for (unsigned i = 0; i < kWarp; ++i) {
      lanes[i].received = lanes[i ^ lanes[i].distance].offered;
      lanes[i].state = State::Ready;
    }
  }
}

}  // namespace

void run_block(unsigned threads, const std::function<void()>& thread) {
  ++blocks_started;
  block.body = &thread;
  block.descending = !block.descending;
  std::fill_n(block.threads, threads, Thread{});
  while (fault.empty()) {
    for (unsigned i = 0; i < threads / kWarp; ++i) run_warp(in_order(i, threads / kWarp) * kWarp);
    const unsigned waiting = count_in(State::AtBarrier, block.threads, threads);
    if (waiting == 0) return;
    if (waiting < threads) fault = "only part of a block reached a barrier";
    for (unsigned i = 0; i < threads; ++i) block.threads[i].state = State::Ready;
  }
}

}  // namespace rt::emulation

using namespace rt::emulation;

uint32_t __shfl_xor_sync(unsigned mask, uint32_t word, unsigned distance) {
  if (mask != 0xffffffff || distance >= kWarp) fault = "a shuffle is not of one whole warp";
  Thread& thread = block.threads[threadIdx.x];
  thread.offered = word;
  thread.distance = distance % kWarp;
  wait(State::AtShuffle);
  return thread.received;
}

void __syncthreads() { wait(State::AtBarrier); }
void __trap() { fault = "a kernel trapped"; }
