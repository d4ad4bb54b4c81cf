#include "core/allocator.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/error.h"
#include "core/sanitizer.h"

namespace rt {
namespace {

// Sizes count in 64-byte units, with 16 classes per doubling: rounding wastes at most 6%.
constexpr size_t kUnit = 64;
constexpr int kSteps = 16;
// A cached block up to this many classes (about 25%) too large is better than a fresh one.
constexpr int kLargerClassesTried = 4;

int class_of(size_t bytes) {
  const size_t units = (std::max<size_t>(bytes, 1) - 1) / kUnit;
  const int shift = std::max<int>(std::bit_width(units / kSteps), 1) - 1;
  return shift * kSteps + (units >> shift);
}

size_t bytes_of(int size_class) {
  const int shift = std::max(size_class / kSteps, 1) - 1;
  return (size_t(size_class - shift * kSteps + 1) << shift) * kUnit;
}

}  // namespace

CachingAllocator::CachingAllocator(std::string device_name, std::unique_ptr<MemorySource> source,
                                   size_t cache_limit)
    : device_name_(std::move(device_name)), source_(std::move(source)), cache_limit_(cache_limit) {}

CachingAllocator::Block CachingAllocator::allocate(size_t bytes) {
  const std::lock_guard lock(mutex_);
  const bool injected = allocations_until_failure_ > 0 && --allocations_until_failure_ == 0;
  const int size_class = class_of(bytes);
  Block block{};
  if (!injected && size_class + kLargerClassesTried < kClassCount) {
    block = take_cached(size_class);
    const size_t aligned = (std::max<size_t>(bytes, 1) + kUnit - 1) / kUnit * kUnit;
    if (!block.data && bytes <= source_->capacity()) {
      block = take_fresh(cache_limit_ > 0 ? bytes_of(size_class) : aligned);
    }
  }
  if (!block.data) {
    const size_t capacity = source_->capacity();
    const size_t available = capacity - std::min(stats_.allocated, capacity);
    throw OutOfMemory(message("out of memory on ", device_name_, ": asked for ", bytes,
                              " bytes, with ", stats_.allocated, " in use and at most ", available,
                              " available", injected ? " (an injected failure)" : ""));
  }
  restrict_access(block.data, block.bytes, bytes);
  stats_.allocated += bytes;
  stats_.peak = std::max(stats_.peak, stats_.allocated);
  most_in_use_ = std::max(most_in_use_, stats_.reserved - cached_bytes_);
  return block;
}

CachingAllocator::Block CachingAllocator::take_cached(int size_class) {
  for (int candidate = size_class; candidate <= size_class + kLargerClassesTried; ++candidate) {
    std::deque<Cached>& blocks = cache_[candidate];
    if (blocks.empty()) continue;
    void* data = blocks.back().data;  // The latest is the likeliest to be in the processor's cache.
    blocks.pop_back();
    cached_bytes_ -= bytes_of(candidate);
    return {data, bytes_of(candidate)};
  }
  return {};
}

CachingAllocator::Block CachingAllocator::take_fresh(size_t bytes) {
  const size_t in_use = stats_.reserved - cached_bytes_ + bytes;
  shrink_cache_to(std::max(most_in_use_, in_use) - in_use + cache_limit_ / 4);
  void* data = source_->acquire(bytes);
  if (!data) {
    shrink_cache_to(0);
    data = source_->acquire(bytes);
  }
  if (data) stats_.reserved += bytes;
  return {data, bytes};
}

void CachingAllocator::free(Block block, size_t bytes) {
  const std::lock_guard lock(mutex_);
  const size_t held = block.bytes;
  stats_.allocated -= bytes;
  const auto try_to_cache = [&] {
    try {
      cache_[class_of(held)].push_back({block.data, ++clock_});
      return true;
    } catch (const std::bad_alloc&) {  // In a destructor it would end the process.
      return false;
    }
  };
  if (held > cache_limit_ || !try_to_cache()) {
    source_->release(block.data, held);
    stats_.reserved -= held;
    return;
  }
  restrict_access(block.data, held, 0);
  cached_bytes_ += held;
  shrink_cache_to(cache_limit_);
}

void CachingAllocator::shrink_cache_to(size_t bytes) {
  const auto age = [](const std::deque<Cached>& blocks) {
    return blocks.empty() ? UINT64_MAX : blocks.front().freed_at;
  };
  while (cached_bytes_ > bytes) {
    const auto oldest = std::ranges::min_element(cache_, {}, age);
    const size_t held = bytes_of(oldest - cache_.begin());
    source_->release(oldest->front().data, held);
    oldest->pop_front();
    cached_bytes_ -= held;
    stats_.reserved -= held;
  }
}

MemoryStats CachingAllocator::stats() const {
  const std::lock_guard lock(mutex_);
  MemoryStats stats = stats_;
  stats.capacity = source_->capacity();
  return stats;
}

void CachingAllocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  stats_.peak = stats_.allocated;
}

int64_t CachingAllocator::fail_allocation(int64_t nth) {
  const std::lock_guard lock(mutex_);
  return std::exchange(allocations_until_failure_, nth);
}

void CachingAllocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  shrink_cache_to(0);
  most_in_use_ = stats_.reserved;
}

}  // namespace rt
