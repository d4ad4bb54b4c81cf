// A sort that leaves ties exactly where libstdc++'s std::sort does, which is where torch has them.
// It makes the same swaps, but finds them with vectors.
#pragma once

#include "cpu/scratch.h"
#include "cpu/selection/keys.h"

namespace rt::cpu::RT_ISA {

// Part of a row. Nothing before it is larger than any of it, and nothing after it is smaller.
struct Range {
  int32_t first, last;
  int depth;  // How many more times it may be split before heapsort takes over.

  static Range whole(int32_t length) {
    return {0, length, 2 * (int(std::bit_width(uint32_t(length))) - 1)};
  }
  int32_t size() const { return last - first; }
};

// Where a sorted row goes.
struct SortedRow {
  float* values;
  int64_t* indices;
  const float* input;
  int32_t sign;  // As the keys were made.
};

// Holds the keys and indices of one range of a row.
class Introsort {
 public:
  // All of a row.
  Introsort(const float* input, int32_t length, int32_t sign);
  // A copy of a part, for another thread: a sort reads a little beyond its range.
  Introsort(const Introsort& source, Range range);

  // One step. The range must be longer than 16, and have some depth left.
  std::pair<Range, Range> split(Range range);

  // The range must be longer than 16.
  bool is_all_ties(Range range) const;

  // All that is left to do.
  void sort(Range range, const SortedRow& out);

 private:
  Introsort(int32_t first, int32_t last);

  int32_t partition(int32_t first, int32_t last);
  void swap(int32_t a, int32_t b);
  void heapsort(Range range);
  void split_into_leaves(Range range);
  void store_leaves(Range range, const SortedRow& out) const;
  void store_ties(int32_t first, int32_t last, int64_t* out);

  const Scratch<int32_t> memory_;
  const int32_t origin_;  // The place in the row of keys_[0]. Private methods count from there.
  int32_t *const keys_, *const indices_;
};

}  // namespace rt::cpu::RT_ISA
