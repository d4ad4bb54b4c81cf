#pragma once

#include <algorithm>
#include <span>

#include "cpu/scratch.h"
#include "cpu/selection/keys.h"

namespace rt::cpu::RT_ISA {

// The first few of a row in sorted order. It takes the steps of std::partial_sort, so ties fall
// the same way. An entry that is not below the bar changes nothing, and need not be offered.
class Leaders {
 public:
  // Whether torch finds so many leaders among `length` elements this way.
  static bool are_few(int64_t count, int64_t length) { return count * 64 <= length; }

  explicit Leaders(int64_t count) : count_(count), heap_(count + 1) {}

  int32_t bar() const { return size_ < count_ ? INT32_MAX : heap_[0].key; }

  // In the order of the row.
  void offer(Entry entry) {
    Entry* const heap = heap_.data();
    if (size_ < count_) {
      heap[size_++] = entry;
      if (size_ == count_) std::make_heap(heap, heap + count_);
    } else if (entry < heap[0]) {
      heap[count_] = entry;
      std::pop_heap(heap, heap + count_ + 1);
    }
  }

  std::span<const Entry> finish() {
    std::sort_heap(heap_.data(), heap_.data() + count_);
    return {heap_.data(), size_t(count_)};
  }

 private:
  const int64_t count_;
  int64_t size_ = 0;
  const Scratch<Entry> heap_;
};

}  // namespace rt::cpu::RT_ISA
