// torch divides every weight by an exponential draw, and takes the largest quotients. Here the
// twister runs in vectors, and a draw's leading bits show whether its logarithm is worth taking.
#include <cmath>

#include "cpu/kernels/kernels.h"
#include "cpu/selection/leaders.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

using Words = Vec<uint32_t>;
using Floats = Vec<float>;

constexpr int kLanes = Words::kLanes, kWords = Twister::kWords;
// A draw is the low 53 bits of two words, of which the first is the high one.
constexpr uint32_t kHighBits = (1 << 21) - 1;

// A twister's words before tempering, as one sequence.
class WordStream {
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

float exponential(const uint32_t* pair) {
  const uint64_t bits = uint64_t{tempered(pair[0]) & kHighBits} << 32 | tempered(pair[1]);
  return -std::log1p(-(bits * 0x1p-53));
}

// The exponential of a uniform u is at least u. So a weight of at most this, times the draw's high
// bits, cannot lead. The margin covers rounding, and tiny products would round too coarsely.
float least_weight_per_unit(const Leaders& leaders) {
  if (leaders.bar() == INT32_MAX) return -1;
  const float quotient = floats_of(leaders.bar(), -1)[0];
  return quotient > 0x1p-100f ? quotient * 0x0.ffp-21f : 0;
}

void offer_row(Leaders& leaders, const float* weights, int32_t length, WordStream& stream) {
  constexpr int kBlock = kWords / 2 / kLanes * kLanes;
  Floats least = least_weight_per_unit(leaders);
  for (int32_t first = 0; first < length; first += kBlock) {
    const int count = std::min(kBlock, length - first);
    const uint32_t* const words = stream.take(2 * count);
    const float* const x = weights + first;
    for (int i = 0; i < count; i += kLanes) {
      const Keys high = bit_cast<int32_t>(tempered(load_even(words + 2 * i)) & kHighBits);
      const Floats some =
          i + kLanes <= count ? Floats::load(x + i) : load_partial(x + i, count - i, 0);
      // A draw of zero makes even a weight of zero win, as NaN.
      uint32_t lanes = bits_of((some > least * convert<float>(high)) | (high == 0));
      if (!lanes) [[likely]] {
        continue;
      }
      for (; lanes; lanes &= lanes - 1) {
        const int at = i + std::countr_zero(lanes);
        if (at >= count) break;
        leaders.offer({key_of(x[at] / exponential(words + 2 * at), -1), first + at});
      }
      least = least_weight_per_unit(leaders);
    }
  }
}

bool is_distribution(const float* weights, int32_t length) {
  Floats largest = 0;
  Floats::Mask invalid = {};
  for (int32_t i = 0; i < length; i += kLanes) {
    const Floats x =
        i + kLanes <= length ? Floats::load(weights + i) : load_partial(weights + i, length - i, 0);
    invalid = invalid | !(x >= 0);
    largest = max(largest, x);
  }
  return !any(invalid | (largest == INFINITY)) && any(largest > 0);
}

}  // namespace

void VectorKernels::run(const SampleTask& task) const {
  const int64_t rows = task.weights.size(0), length = task.weights.size(1),
                count = task.out.size(1);
  require_worthwhile(count == 1 || Leaders::are_few(count, length), "many samples are drawn");
  const auto weights = task.weights.accessor<float, 2>();
  const auto out = task.out.accessor<int64_t, 2>();
  for (int64_t row = 0; row < rows; ++row) {
    require(is_distribution(&weights(row, 0), length), "the weights are not a distribution");
  }
  const std::lock_guard lock(*task.generator.mutex);
  WordStream stream(*task.generator.twister);
  for (int64_t row = 0; row < rows; ++row) {
    Leaders leaders(count);
    offer_row(leaders, &weights(row, 0), length, stream);
    const std::span drawn = leaders.finish();
    for (int64_t i = 0; i < count; ++i) out(row, i) = drawn[i].index;
  }
  stream.store(*task.generator.twister);
}

}  // namespace rt::cpu::RT_ISA
