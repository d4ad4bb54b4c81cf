#include "cpu/selection/introsort.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int kLanes = Keys::kLanes;
constexpr int kLeaf = 16;    // std::sort leaves ranges of this size to a stable insertion sort.
constexpr int kWindow = 64;  // How many keys are compared at once, and may be read beyond a range.
constexpr int kBatch = 512;  // A range that is split into leaves and then stored in one go.

// Bit i is whether x[i] is at least the pivot.
template <int Width>
RT_INLINE uint64_t not_below(const int32_t* x, Keys pivot) {
  uint64_t bits = 0;
#pragma GCC unroll 16
  for (int i = 0; i < Width; i += kLanes)
    bits |= uint64_t{bits_of_less(pivot - 1, Keys::load(x + i))} << i;
  return bits;
}

// Bit i is whether end[-1 - i] is at most the pivot.
template <int Width>
RT_INLINE uint64_t not_above(const int32_t* end, Keys pivot) {
  uint64_t bits = 0;
#pragma GCC unroll 16
  for (int i = 0; i < Width; i += kLanes)
    bits |= uint64_t{bits_of_less(reverse_lanes(Keys::load(end - i - kLanes)), pivot + 1)} << i;
  return bits;
}

// Swaps low[i] with high[-1 - i] for a whole number of vectors.
RT_INLINE void swap_mirrored(int32_t* low, int32_t* high, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Keys a = Keys::load(low + i), b = Keys::load(high - i - kLanes);
    reverse_lanes(b).store(low + i);
    reverse_lanes(a).store(high - i - kLanes);
  }
}

// What a split does to `count` ties: the middle one goes first, and the others are reversed.
// Returns the size of the first part.
int32_t split_ties(int32_t* indices, int32_t count) {
  std::swap(indices[0], indices[count / 2]);
  const int32_t whole = (count - 1) / 2 / kLanes * kLanes;
  swap_mirrored(indices + 1, indices + count, whole);
  int32_t *const low = indices + 1 + whole, *const high = indices + count - whole;
  if (high - low >= kLanes) {
    swap_mirrored(low, high, kLanes);  // The two vectors overlap, and agree where they do.
  } else {
    std::reverse(low, high);
  }
  return 1 + (count - 1) / 2;
}

// For each small number of ties, the order in which they end up.
struct TieOrders {
  static constexpr int kMost = 128;
  uint8_t of[kMost + 1][kMost] = {};

  TieOrders() {
    for (int count = 1; count <= kMost; ++count) {
      int32_t places[kMost];
      std::iota(places, places + count, 0);
      if (count <= kLeaf) {
        std::copy_n(places, count, of[count]);
        continue;
      }
      const int cut = split_ties(places, count);
      for (int i = 0; i < count; ++i)
        of[count][i] = places[i < cut ? of[cut][i] : cut + of[count - cut][i - cut]];
    }
  }
};

// Turns sorted keys back into the input's floats, once their indices have been stored.
void store_values(const int32_t* keys, int32_t first, int32_t count, const SortedRow& out) {
  float* const values = out.values + first;
  const auto look_up = [&](int32_t i, int32_t end) {
    for (; i < end; ++i) values[i] = out.input[out.indices[first + i]];
  };
  int32_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Keys some = Keys::load(keys + i);
    floats_of(some, out.sign).store(values + i);
    if (bits_of(name_several_floats(some))) look_up(i, i + kLanes);
  }
  look_up(i, count);
}

}  // namespace

Introsort::Introsort(int32_t first, int32_t last)
    : memory_(2 * (int64_t{last} - first) + 4 * kWindow),
      origin_(first),
      keys_(memory_.data() + kWindow),
      indices_(keys_ + (last - first + kLanes - 1) / kLanes * kLanes + kWindow) {
  std::fill_n(keys_ - kWindow, kWindow, INT32_MIN);
  std::fill_n(keys_ + (last - first), kWindow, INT32_MAX);
}

Introsort::Introsort(const float* input, int32_t length, int32_t sign) : Introsort(0, length) {
  int32_t *const keys = keys_, *const indices = indices_, i = 0;
  for (; i + kLanes <= length; i += kLanes) {
    keys_of(Vec<float>::load(input + i), sign).store(keys + i);
    (Keys::lane_numbers() + i).store(indices + i);
  }
  for (; i < length; ++i) keys[indices[i] = i] = key_of(input[i], sign);
}

Introsort::Introsort(const Introsort& source, Range range) : Introsort(range.first, range.last) {
  std::copy_n(source.keys_ + (range.first - source.origin_), range.size(), keys_);
  std::copy_n(source.indices_ + (range.first - source.origin_), range.size(), indices_);
}

inline void Introsort::swap(int32_t a, int32_t b) {
  std::swap(keys_[a], keys_[b]);
  std::swap(indices_[a], indices_[b]);
}

// Hoare's partition swaps the k-th key from the left that is not below the pivot with the k-th from
// the right that is not above it, until the two cross.
inline int32_t Introsort::partition(int32_t first, int32_t last) {
  int32_t *const keys = keys_, *const indices = indices_;
  {
    // The median of three goes first. Which of equal ones it is matters.
    const int32_t places[] = {first + 1, first + (last - first) / 2, last - 1};
    const int32_t a = keys[places[0]], b = keys[places[1]], c = keys[places[2]];
    constexpr uint8_t kMedians[] = {1, 0, 2, 1, 0, 2, 0, 1};
    swap(first, places[kMedians[(a < b) + 2 * (b < c) + 4 * (a < c)]]);
  }
  const Keys pivot = keys[first];
  int64_t low = first + 1, high = last;
  int64_t swapped = last;  // The latest place on the right, which now stops the scan from the left.
  while (true) {
    const bool is_wide = high - low > kWindow;
    const int width = is_wide ? kWindow : kWindow / 2;
    uint64_t left =
        is_wide ? not_below<kWindow>(keys + low, pivot) : not_below<kWindow / 2>(keys + low, pivot);
    uint64_t right = is_wide ? not_above<kWindow>(keys + high, pivot)
                             : not_above<kWindow / 2>(keys + high, pivot);
    if (!left || !right) {
      if (!left) low += width;
      if (!right) high -= width;
      continue;
    }
    if (!~(left & right) && high - low >= 2 * kWindow) {
      swap_mirrored(keys + low, keys + high, kWindow);
      swap_mirrored(indices + low, indices + high, kWindow);
      low += kWindow;
      swapped = high -= kWindow;
      continue;
    }
    int64_t from;
    do {
      from = low + std::countr_zero(left);
      const int64_t to = high - 1 - std::countr_zero(right);
      if (from >= to) return std::min(from, swapped);
      std::swap(keys[from], keys[to]);
      std::swap(indices[from], indices[to]);
      swapped = to;
      left &= left - 1;
      right &= right - 1;
    } while (left && right);
    low = from + 1;
    high = swapped;
  }
}

std::pair<Range, Range> Introsort::split(Range range) {
  const int32_t cut = origin_ + partition(range.first - origin_, range.last - origin_);
  return {{range.first, cut, range.depth - 1}, {cut, range.last, range.depth - 1}};
}

bool Introsort::is_all_ties(Range range) const {
  const int32_t* const keys = keys_ + (range.first - origin_);
  const Keys key = keys[0];
  for (int32_t i = 0; i < range.size(); i += kLanes) {
    if (bits_of(Keys::load(keys + std::min(i, range.size() - kLanes)) != key)) return false;
  }
  return true;
}

void Introsort::heapsort(Range range) {
  const Scratch<Entry> entries(range.size());
  int32_t *const keys = keys_ + range.first, *const indices = indices_ + range.first;
  for (int32_t i = 0; i < range.size(); ++i) entries[i] = {keys[i], indices[i]};
  std::make_heap(entries.data(), entries.data() + range.size());
  std::sort_heap(entries.data(), entries.data() + range.size());
  for (int32_t i = 0; i < range.size(); ++i) {
    keys[i] = entries[i].key;
    indices[i] = entries[i].index;
  }
}

// Level by level, so that no branch depends on the size of a part, and a split's stores have
// landed before its parts are loaded.
void Introsort::split_into_leaves(Range range) {
  Range queue[kBatch + 2];
  queue[0] = range;
  for (int next = 0, end = range.size() > kLeaf; next < end; ++next) {
    const auto [first, last, depth] = queue[next];
    if (depth == 0) {
      heapsort(queue[next]);
      continue;
    }
    const int32_t cut = partition(first, last);
    queue[end] = {first, cut, depth - 1};
    end += cut - first > kLeaf;
    queue[end] = {cut, last, depth - 1};
    end += last - cut > kLeaf;
  }
}

// The insertion sort would move a key past the smaller ones after it and the larger ones before
// it, all of which are in its leaf. So counting those gives its place.
void Introsort::store_leaves(Range range, const SortedRow& out) const {
  alignas(64) int32_t places[kBatch], sorted[kBatch];
  const int32_t *const keys = keys_ + range.first, *const indices = indices_ + range.first;
  const int32_t count = range.size();
  for (int32_t i = 0; i < count; i += kLanes) {
    const Keys own = Keys::load(keys + i);
    Keys forward = Keys::lane_numbers() + i, back = 0;
#pragma GCC unroll 15
    for (int distance = 1; distance < kLeaf; ++distance) {
      forward = count_if_less(forward, Keys::load(keys + i + distance), own);
      back = count_if_less(back, own, Keys::load(keys + i - distance));
    }
    (forward - back).store(places + i);
  }
  int64_t* const targets = out.indices + origin_ + range.first;
#pragma GCC unroll 4
  for (int32_t i = 0; i < count; ++i) {
    const int32_t place = places[i];
    sorted[place] = keys[i];
    targets[place] = indices[i];
  }
  store_values(sorted, origin_ + range.first, count, out);
}

void Introsort::store_ties(int32_t first, int32_t last, int64_t* out) {
  static const TieOrders orders;
  while (last - first > TieOrders::kMost) {
    const int32_t cut = first + split_ties(indices_ + first, last - first);
    store_ties(std::exchange(first, cut), cut, out);
  }
  const int32_t* const indices = indices_ + first;
  const uint8_t* const order = orders.of[last - first];
#pragma GCC unroll 4
  for (int32_t i = 0; i < last - first; ++i) out[first + i] = indices[order[i]];
}

void Introsort::sort(Range range, const SortedRow& out) {
  const Range own{range.first - origin_, range.last - origin_, range.depth};
  const int32_t size = range.size();
  if (size > kLeaf && range.depth >= int(std::bit_width(uint32_t(size))) && is_all_ties(range)) {
    store_ties(own.first, own.last, out.indices + origin_);
    store_values(keys_ + own.first, range.first, size, out);
  } else if (size <= kBatch) {
    split_into_leaves(own);
    store_leaves(own, out);
  } else if (range.depth == 0) {
    heapsort(own);
    std::copy_n(indices_ + own.first, size, out.indices + range.first);
    store_values(keys_ + own.first, range.first, size, out);
  } else {
    const auto [low, high] = split(range);
    sort(low, out);
    sort(high, out);
  }
}

}  // namespace rt::cpu::RT_ISA
