#include <cstring>
#include <map>
#include <random>
#include <thread>

#include "core/sanitizer.h"
#include "cpu/host_memory.h"
#include "cpu/scratch.h"
#include "tensors.h"

namespace rt::testing {
namespace {

constexpr size_t KiB = 1024;

// Host memory of a small capacity, which keeps its own books.
struct LimitedMemory final : MemorySource {
  explicit LimitedMemory(size_t limit) : limit(limit) {}

  void* acquire(size_t bytes) override {
    if (held + bytes > limit) return nullptr;
    void* data = cpu::HostMemory().acquire(bytes);
    held += blocks[data] = bytes;
    ++acquisitions;
    return data;
  }
  void release(void* data, size_t bytes) override {
    held -= bytes;
    if (blocks.at(data) == bytes) blocks.erase(data);
    cpu::HostMemory().release(data, bytes);
  }
  size_t capacity() const override { return limit; }

  const size_t limit;
  std::map<void*, size_t> blocks;
  size_t held = 0, acquisitions = 0;
};

struct Fixture {
  explicit Fixture(size_t cache_limit, size_t capacity = 64 * KiB * KiB)
      : source(new LimitedMemory(capacity)),
        allocator("test", std::unique_ptr<MemorySource>(source), cache_limit) {}

  // Allocates a block, frees it, and says where it was.
  void* touch(size_t bytes) { return Buffer(allocator, bytes).data(); }

  LimitedMemory* const source;
  CachingAllocator allocator;
};

TEST(allocator_counts_allocated_reserved_and_peak_bytes) {
  Fixture test(KiB * KiB, 4096 * KiB);
  const Buffer kept(test.allocator, 1000);
  test.touch(5000);
  const MemoryStats stats = test.allocator.stats();
  CHECK(stats.allocated == 1000 && stats.peak == 6000 && stats.capacity == 4096 * KiB);
  CHECK(stats.reserved == 1024 + 5120 && stats.reserved == test.source->held);

  test.allocator.reset_peak();
  test.allocator.empty_cache();
  CHECK(test.allocator.stats().peak == 1000);
  CHECK(test.allocator.stats().reserved == 1024 && test.source->blocks.size() == 1);
}

TEST(allocator_aligns_blocks_and_wastes_at_most_a_sixteenth) {
  Fixture test(0);
  for (size_t bytes = 0; bytes < 8 * KiB * KiB; bytes += 1 + bytes / 37) {
    const Buffer buffer(test.allocator, bytes);
    CHECK(buffer.data() && reinterpret_cast<uintptr_t>(buffer.data()) % 64 == 0);
    CHECK(test.source->held >= bytes && test.source->held <= bytes + bytes / 16 + 64);
  }
  CHECK(test.source->blocks.empty());
}

TEST(allocator_reuses_a_block_that_is_not_much_too_large) {
  Fixture test(KiB * KiB);
  void* const first = test.touch(64 * KiB);
  CHECK(test.touch(64 * KiB) == first && test.touch(58 * KiB) == first);
  CHECK(test.source->acquisitions == 1);
  CHECK(test.touch(32 * KiB) != first && test.touch(65 * KiB) != first);
}

TEST(allocator_cache_keeps_to_its_limit_by_dropping_the_oldest) {
  Fixture test(96 * KiB);
  std::vector<std::unique_ptr<Buffer>> buffers;
  std::vector<void*> addresses;
  for (size_t size : {32, 16, 48, 32}) {
    buffers.push_back(std::make_unique<Buffer>(test.allocator, size * KiB));
    addresses.push_back(buffers.back()->data());
  }
  for (auto& buffer : buffers) buffer.reset();
  CHECK(test.allocator.stats().reserved == 96 * KiB);
  for (int i = 0; i < 4; ++i) CHECK(test.source->blocks.contains(addresses[i]) == (i > 0));
}

TEST(allocator_does_not_cache_a_block_over_the_limit) {
  Fixture test(96 * KiB);
  std::optional<Buffer> large(std::in_place, test.allocator, 128 * KiB);
  void* const small = test.touch(KiB);
  large.reset();
  CHECK(test.source->held == KiB && test.source->blocks.contains(small));
}

TEST(allocator_does_not_grow_with_ever_changing_sizes) {
  constexpr size_t kLimit = 1024 * KiB;
  Fixture test(kLimit);
  size_t most_cached = 0;
  for (size_t bytes = 64; bytes <= kLimit / 2; bytes += bytes / 8) {
    const Buffer buffer(test.allocator, bytes);
    most_cached = std::max(most_cached, test.source->held - test.source->blocks.at(buffer.data()));
  }
  CHECK(most_cached > kLimit / 8 && most_cached <= kLimit / 4);
}

TEST(allocator_gives_up_its_cache_before_running_out) {
  Fixture test(KiB * KiB, 100 * KiB);
  test.touch(40 * KiB);
  const Buffer buffer(test.allocator, 80 * KiB);
  CHECK(test.source->held == 80 * KiB && test.allocator.stats().reserved == 80 * KiB);
}

TEST(allocator_reports_running_out_and_carries_on) {
  Fixture test(KiB * KiB, 8192);
  const Buffer kept(test.allocator, 4096);
  CHECK_THROWS(OutOfMemory,
               "out of memory on test: asked for 5000 bytes, with 4096 in use and at most 4096",
               test.touch(5000));
  CHECK_THROWS(OutOfMemory, "out of memory", test.touch(SIZE_MAX));
  CHECK(test.allocator.stats().peak == 4096 && test.allocator.stats().reserved == 4096);
  CHECK(test.touch(4096));
  CHECK_THROWS(OutOfMemory, "on cpu", Tensor::empty(cpu::device(), {int64_t{1} << 50}, Float32));
}

TEST(allocator_never_gives_two_threads_the_same_block) {
  Fixture test(64 * KiB);
  std::atomic<int> intact = 0;
  const auto churn = [&](char mark) {
    std::minstd_rand random(mark);
    for (int round = 0; round < 500; ++round) {
      const std::string contents(1 + random() % (16 * KiB), mark);
      const Buffer buffer(test.allocator, contents.size());
      std::memcpy(buffer.data(), contents.data(), contents.size());
      if (round % 16 == 0) std::this_thread::yield();
      if (round % 100 == 0) test.allocator.empty_cache();
      intact += std::memcmp(buffer.data(), contents.data(), contents.size()) == 0;
    }
  };
  std::vector<std::jthread> threads;
  for (char mark = 1; mark <= 8; ++mark) threads.emplace_back(churn, mark);
  threads.clear();
  CHECK(intact == 8 * 500 && test.allocator.stats().allocated == 0);
  test.allocator.empty_cache();
  CHECK(test.allocator.stats().reserved == 0 && test.source->blocks.empty());
}

TEST(scratch_blocks_are_aligned_and_separate) {
  for (int64_t count : {1, 1000, 5 << 20, 70}) {
    const cpu::Scratch<char> outer(count), inner(count);
    std::memset(outer.data(), 1, count);
    std::memset(inner.data(), 2, count);
    CHECK(reinterpret_cast<uintptr_t>(inner.data()) % 64 == 0);
    CHECK(outer[0] == 1 && outer[count - 1] == 1);
  }
}

#ifdef __SANITIZE_ADDRESS__
TEST(the_sanitizer_sees_the_exact_end_of_every_block) {
  const auto ends_at = [](std::byte* end) {
    return !__asan_address_is_poisoned(end - 1) && __asan_address_is_poisoned(end);
  };
  for (size_t bytes : {100, 99, 128, 256 << 10, 300'001, 300'000}) {
    std::optional<Buffer> buffer(std::in_place, cpu::device().allocator(), bytes);
    std::byte* const data = buffer->data();
    CHECK(ends_at(data + bytes));
    CHECK(ends_at(cpu::Scratch<std::byte>(bytes).data() + bytes));
    buffer.reset();
    CHECK(__asan_address_is_poisoned(data));
  }
}
#endif

}  // namespace
}  // namespace rt::testing
