// Finds the keys that a mask hides at either end, such as a cache's unused slots, so that they need
// not be read. A NaN or an infinity among them then does not reach the result, as it would in
// torch.
#pragma once

#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

// The keys outside [begin, end) have no weight for any query whose mask was added. Both ends are
// those of blocks, so a short run is not skipped.
class VisibleKeys {
 public:
  static constexpr int64_t kBlock = 32;

  explicit VisibleKeys(int64_t keys) : keys_(keys), begin_(keys) {}

  void add(const Tile& mask, int64_t queries);

  // Never empty: where every key is hidden, one block gives the result for that.
  int64_t begin() const { return end_ > 0 ? begin_ : 0; }
  int64_t end() const { return end_ > 0 ? end_ : std::min(kBlock, keys_); }
  bool are_all() const { return begin_ == 0 && end_ == keys_; }

 private:
  template <class S>
  void add_row(const S* mask);

  int64_t keys_, begin_, end_ = 0;
};

}  // namespace rt::cpu::RT_ISA
