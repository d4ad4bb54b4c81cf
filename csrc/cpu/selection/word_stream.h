// torch's Mersenne Twister, run in vectors.
#pragma once

#include <algorithm>

#include "common/generator.h"
#include "core/error.h"
#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

// A draw is the low 53 bits of two words, of which the first is the high one.
inline constexpr uint32_t kHighBits = (1 << 21) - 1;

// A twister's words before tempering, as one sequence.
class WordStream {
  using Words = Vec<uint32_t>;
  static constexpr int kLanes = Words::kLanes, kWords = Twister::kWords;

 public:
  explicit WordStream(const Twister& twister) : used_(kWords + 1 - twister.left) {
    require_supported(twister.left == 1 || int64_t{twister.next} == used_,
                      "the generator's state is unusual");
    std::copy_n(twister.words, kWords, words_);
  }

  // At most kWords. Two more vectors may be read.
  const uint32_t* take(int count) {
    drop_used_state();
    if (used_ + count > kWords) append_next_state();
    return words_ + std::exchange(used_, used_ + count);
  }

  void store(Twister& twister) {
    drop_used_state();
    std::copy_n(words_, kWords, twister.words);
    twister.next = used_;
    twister.left = kWords + 1 - used_;
  }

 private:
  void append_next_state() {
    for (uint32_t* at = words_; at < words_ + kWords; at += kLanes) {
      const Words mixed = (Words::load(at) & 0x80000000) | (Words::load(at + 1) & 0x7fffffff);
      (Words::load(at + 397) ^ (mixed >> 1) ^ (-(mixed & 1) & 0x9908b0df)).store(at + kWords);
    }
  }

  void drop_used_state() {
    if (used_ <= kWords) return;
    std::copy_n(words_ + kWords, kWords, words_);
    used_ -= kWords;
  }

  alignas(64) uint32_t words_[2 * kWords + 2 * kLanes] = {};
  int used_;
};

template <class Word>
RT_INLINE Word tempered(Word x) {
  x = x ^ (x >> 11);
  x = x ^ ((x << 7) & 0x9d2c5680);
  x = x ^ ((x << 15) & 0xefc60000);
  return x ^ (x >> 18);
}

inline uint64_t draw_from(const uint32_t* pair) {
  return uint64_t{tempered(pair[0]) & kHighBits} << 32 | tempered(pair[1]);
}

}  // namespace rt::cpu::RT_ISA
