#include "cpu/quantized/activations.h"

#include "cpu/scratch.h"
#include "cpu/simd/integer_dot.h"
#include "cpu/simd/lane_bits.h"
#include "cpu/simd/ownership.h"

namespace rt::cpu::RT_ISA {
namespace {

using quantized::kBlockCols;
using V = Vec<float>;
constexpr int kLanes = V::kLanes, kBlockVectors = kBlockCols / kLanes;

// Magnitudes are compared by their bits, which order as integers do, with NaN above infinity.
constexpr int32_t bits_of_float(float value) { return std::bit_cast<int32_t>(value); }
RT_INLINE Words magnitudes(const float* values) { return bit_cast<int32_t>(abs(V::load(values))); }
constexpr auto kLarger = [](Words a, Words b) { return max(a, b); };

// Below this, the reciprocal of a step would overflow. Above that, a block's sum might.
constexpr float kSmallestRange = 0x1p-110f, kLargestRounded = 0x1p110f;

// An outlier is this many times the typical largest value of a block. That takes out about one
// value in 400, and three quarters of what rounding to 8 bits costs a language model.
constexpr float kOverBlocks = 3;
// Most blocks may have one. So it is also one if it is this many times a typical value, with a gap
// of the second factor below it: a GELU's results spread evenly over many orders of magnitude.
constexpr float kOverValues = 48, kGap = 8;
// With 16 bits, a value must be this much larger still.
constexpr float kWideMargin = 8;

// Lane i of the result combines all lanes of vector i.
template <int Count = kLanes, class Combine>
RT_INLINE Words fold_each(const Words* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const Words a = fold_each<Count / 2>(vectors, combine);
    const Words b = fold_each<Count / 2>(vectors + Count / 2, combine);
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return combine(__builtin_shufflevector(a.raw, b.raw, (2 * Lane)...),
                     __builtin_shufflevector(a.raw, b.raw, (2 * Lane + 1)...));
    }(std::make_integer_sequence<int, kLanes>{});
  }
}

// Of the magnitudes that are not zero. A float's bits are nearly its logarithm.
class GeometricMean {
 public:
  RT_INLINE void add(Words magnitudes) {
    const Words logarithms = magnitudes >> kDropped;
    sum_ = sum_ + logarithms;
    count_ = count_if_less(count_, 0, logarithms);
  }
  // Infinity if there are none.
  RT_INLINE float value() const {
    const uint32_t sum = sum_lanes(sum_), count = sum_lanes(count_);
    return count ? std::bit_cast<float>(sum / count << kDropped) : INFINITY;
  }

 private:
  static constexpr int kDropped = 20;  // So that the sum of millions fits.
  Words sum_ = 0, count_ = 0;
};

// Two vectors of integers in their low 16 bits, as one vector of pairs.
RT_INLINE Words as_pairs(Words first, Words second) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    const Words low = __builtin_shufflevector(first.raw, second.raw, (Lane / 2 * 4 + Lane % 2)...);
    const Words high =
        __builtin_shufflevector(first.raw, second.raw, (Lane / 2 * 4 + Lane % 2 + 2)...);
    return (low & 0xffff) | high << 16;
  }(std::make_integer_sequence<int, kLanes>{});
}

// The low bytes of the lanes, in runs of `Run` that lie `Stride` bytes apart.
template <int Run, int Stride>
RT_INLINE void store_bytes(std::byte* target, const Words (&integers)[kBlockVectors]) {
  static_assert(Run % kLanes == 0);
#pragma GCC unroll 8
  for (int col = 0; col < kBlockCols; col += kLanes) {
    store_low_bytes(integers[col / kLanes], target + col / Run * Stride + col % Run);
  }
}

template <InputPacking Packing>
RT_INLINE void store_integers(std::byte* block, int place, const Words (&integers)[kBlockVectors]) {
  constexpr int kRun = Packing.depth;
  if constexpr (Packing.bits == 8) {
    constexpr int kJoined = Packing.rows == 1 ? kBlockCols : kRun;
    store_bytes<kJoined, kJoined * Packing.rows>(block + place * kRun, integers);
  } else if constexpr (kRun == 2) {
    for (int i = 0; i < kBlockVectors / 2; ++i) {
      as_pairs(integers[2 * i], integers[2 * i + 1])
          .store(reinterpret_cast<int32_t*>(block) + i * kLanes);
    }
  } else {
    Words high[kBlockVectors];
    for (int i = 0; i < kBlockVectors; ++i) high[i] = (integers[i] + 128) >> 8;
    store_bytes<kRun, 2 * kRun>(block, high);
    store_bytes<kRun, 2 * kRun>(block + kRun, integers);
  }
}

// A row of whole blocks. Whatever it keeps for each block is padded to whole vectors.
class Row {
 public:
  // `next`, a row to come, is fetched while this row is rounded.
  Row(const float* values, const float* next, int64_t blocks)
      : values_(values), next_(next), blocks_(blocks), largest_(round_up(blocks, kLanes)) {}

  // Notes each block's largest magnitude, and finds the one past which a value is an outlier.
  [[gnu::flatten]] void measure(float margin) {
    GeometricMean typical_value, typical_block;
    Words largest_of_all = 0;
    for (int64_t first = 0; first < blocks_; first += kLanes) {
      Words each[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        each[i] = 0;
        if (first + i >= blocks_) continue;
        unrolled<kBlockVectors / 2>([&](int half) {
          const float* const at = values_ + (first + i) * kBlockCols + half * kLanes;
          const Words larger = max(magnitudes(at), magnitudes(at + kBlockCols / 2));
          typical_value.add(larger);
          each[i] = max(each[i], larger);
        });
      }
      const Words largest = fold_each(each, kLarger);
      largest.store(&largest_[first]);
      typical_block.add(largest);
      largest_of_all = max(largest_of_all, largest);
    }
    float limit = std::min(kLargestRounded, margin * kOverBlocks * typical_block.value());
    if (const float lower = margin * kOverValues * typical_value.value(); lower < limit) {
      limit = first_gap(lower, limit);
    }
    // A row that is too small for its steps is all outliers.
    limit_ = bits_of_less(bits_of_float(0x1p10f * kSmallestRange), largest_of_all)
                 ? bits_of_float(limit)
                 : 0;
  }

  // And leaves them out of their blocks' largest magnitudes.
  [[gnu::flatten]] void find_outliers(std::vector<Outlier>& found) const {
    for (int64_t first = 0; first < blocks_; first += kLanes) {
      for (uint32_t blocks = bits_of_less(limit_, Words::load(&largest_[first])); blocks;
           blocks &= blocks - 1) {
        const int64_t block = first + std::countr_zero(blocks), left = block * kBlockCols;
        Words largest = 0;
        uint32_t cols = 0;
        unrolled<kBlockVectors>([&](int i) {
          const Words sizes = magnitudes(values_ + left + i * kLanes);
          cols |= bits_of_less(limit_, sizes) << i * kLanes;
          largest = max(largest, select(sizes > limit_, Words(0), sizes));
        });
        largest_[block] = fold_lanes(largest, kLarger);
        for (; cols; cols &= cols - 1) {
          const int64_t col = left + std::countr_zero(cols);
          if (found.empty()) found.reserve(kBlockCols);
          found.push_back({static_cast<uint32_t>(col), values_[col]});
        }
      }
    }
  }

  template <InputPacking Packing>
  [[gnu::flatten]] void round(Activations target, Activations later, int place) const {
    // 16-bit integers must also split into two signed bytes.
    constexpr float kLargestInteger = Packing.bits == 8 ? 127 : 127 * 256;
    // Adding this rounds a float, and leaves the integer in its low bits.
    constexpr float kShift = 0x1.8p23f;
    for (int64_t first = 0; first < blocks_; first += kLanes) {
      const int count = std::min<int64_t>(kLanes, blocks_ - first);
      const V ranges = max(bit_cast<float>(Words::load(&largest_[first])), kSmallestRange);
      float factors[kLanes], steps[kLanes], sums[kLanes];
      (kLargestInteger / ranges).store(factors);
      Words each[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        each[i] = 0;
        if (i >= count) continue;
        for (int col : {0, kBlockCols / 2}) prefetch(next_ + (first + i) * kBlockCols + col);
        prefetch_for_writing(later.data + (first + i) * later.block_stride);
        Words integers[kBlockVectors];
        unrolled<kBlockVectors>([&](int part) {
          const float* const at = values_ + (first + i) * kBlockCols + part * kLanes;
          const V kept = select(magnitudes(at) > limit_, V(0), V::load(at));
          integers[part] = bit_cast<int32_t>(kept * factors[i] + kShift);
          each[i] = each[i] + integers[part];
        });
        store_integers<Packing>(target.data + (first + i) * target.block_stride, place, integers);
      }
      const Words totals = fold_each(each, [](Words a, Words b) { return a + b; }) -
                           Words(bits_of_float(kShift)) * kBlockCols;
      int32_t unbias[kLanes];
      (totals * -quantized::code_bias(8)).store(unbias);
      const V step = ranges * (1 / kLargestInteger);
      step.store(steps), (convert<float>(totals) * step).store(sums);
      std::byte* at = target.data + first * target.block_stride + Packing.integer_bytes();
      for (int i = 0; i < count; ++i, at += target.block_stride) {
        reinterpret_cast<BlockTerms*>(at)[place] = {steps[i], sums[i], unbias[i]};
      }
    }
  }

 private:
  // The first magnitude from `lower` on that has few values just below it, or else `upper`.
  float first_gap(float lower, float upper) const {
    for (int64_t near_or_above = count_above(lower / kGap); lower < upper; lower *= kGap) {
      const int64_t above = count_above(lower);
      if (4 * (near_or_above - above) <= above) return lower;
      near_or_above = above;
    }
    return upper;
  }

  int64_t count_above(float magnitude) const {
    Words counts[kBlockVectors];
    for (Words& count : counts) count = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      unrolled<kBlockVectors>([&](int i) {
        counts[i] = count_if_less(counts[i], bits_of_float(magnitude),
                                  magnitudes(values_ + block * kBlockCols + i * kLanes));
      });
    }
    for (int i = 1; i < kBlockVectors; ++i) counts[0] = counts[0] + counts[i];
    return sum_lanes(counts[0]);
  }

  const float *const values_, *const next_;
  const int64_t blocks_;
  const Scratch<int32_t> largest_;
  int32_t limit_;
};

template <class... Dots>
void round_for(DotList<Dots...>, const Row& row, Activations target, Activations later,
               InputPacking packing, int place) {
  const auto round_if_equal = [&]<InputPacking Own> {
    if (packing != Own) return false;
    row.round<Own>(target, later, place);
    return true;
  };
  (round_if_equal
       .template operator()<InputPacking{Dots::kInputBits, Dots::kDepth, Dots::kRows}>() ||
   ...);
}

}  // namespace

void round_activations(Activations target, Activations later, InputPacking packing, int place,
                       const Tile& input, int64_t cols, std::vector<Outlier>& found) {
  const int64_t blocks = quantized::block_count(cols), padded = blocks * kBlockCols;
  const bool is_ready = input.has_rows_of<float>() && padded == cols;
  const Scratch<float> copy(is_ready ? 0 : padded);
  if (!is_ready) {
    copy_tile(Tile::of(copy.data()), input, 1, cols);
    std::fill(copy.data() + cols, copy.data() + padded, 0.0f);
  }
  Row row(is_ready ? input.as<float>() : copy.data(), input.at(2, 0).as<float>(), blocks);
  row.measure(packing.bits == 8 ? 1 : kWideMargin);
  row.find_outliers(found);
  round_for(IntegerDots{}, row, target, later, packing, place);
}

}  // namespace rt::cpu::RT_ISA
