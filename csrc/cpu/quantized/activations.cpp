#include "cpu/quantized/activations.h"

#include "cpu/scratch.h"
#include "cpu/simd/integer_dot.h"

namespace rt::cpu::RT_ISA {
namespace {

using quantized::kBlockCols;
using V = Vec<float>;
constexpr int kBlockVectors = kBlockCols / V::kLanes;

// Splits into two signed bytes, so every processor works with the same integers.
constexpr float kLargestInteger = 127 * 256;
// Below this, the reciprocal of the step would overflow.
constexpr float kSmallestRange = 0x1p-110f;

// The bits of magnitudes order as integers do, with NaN above infinity.
float largest_magnitude(const float* values, int64_t count) {
  Words largest = 0;
  for (int64_t i = 0; i < count; i += V::kLanes) {
    largest = max(largest, bit_cast<int32_t>(abs(V::load(values + i))));
  }
  return std::bit_cast<float>(fold_lanes(largest, [](Words a, Words b) { return max(a, b); }));
}

// Two vectors of integers that fit 16 bits, as one vector of pairs.
RT_INLINE Words as_pairs(Words first, Words second) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    const Words low = __builtin_shufflevector(first.raw, second.raw, (Lane / 2 * 4 + Lane % 2)...);
    const Words high =
        __builtin_shufflevector(first.raw, second.raw, (Lane / 2 * 4 + Lane % 2 + 2)...);
    return (low & 0xffff) | high << 16;
  }(std::make_integer_sequence<int, Words::kLanes>{});
}

[[maybe_unused]] RT_INLINE void store_bytes(int8_t* target, Words values) {
  const auto bytes = __builtin_convertvector(values.raw, RawVector<int8_t, Words::kLanes>);
  std::memcpy(target, &bytes, sizeof(bytes));
}

template <int Elements, bool Sums>
[[gnu::flatten]] void round_blocks(Activations target, const float* values, int64_t blocks,
                                   float factor) {
  for (int64_t block = 0; block < blocks; ++block, values += kBlockCols) {
    int32_t* const words = target.blocks[block * target.stride].words;
    Words integers[kBlockVectors];
    V sum = 0;
    unrolled<kBlockVectors>([&](int i) {
      const V rounded = rint(V::load(values + i * V::kLanes) * factor);
      integers[i] = convert<int32_t>(rounded);
      sum = sum + rounded;
    });
    if (Sums) target.sums[block * target.stride] = sum_lanes(sum);
    if constexpr (Elements == 2) {
      unrolled<kBlockVectors / 2>([&](int i) {
        as_pairs(integers[2 * i], integers[2 * i + 1]).store(words + i * V::kLanes);
      });
    } else {
      unrolled<kBlockVectors>([&](int i) {
        int8_t* const high = reinterpret_cast<int8_t*>(words) + i * V::kLanes;
        store_bytes(high, (integers[i] + 128) >> 8);
        store_bytes(high + kBlockCols, integers[i]);
      });
    }
  }
}

}  // namespace

float round_activations(Activations target, const Tile& row, int64_t cols, int elements,
                        bool sums) {
  const int64_t blocks = quantized::block_count(cols), padded = blocks * kBlockCols;
  const Scratch<float> copy(padded);
  const float* values = row.as<float>();
  if (!row.has_rows_of<float>() || padded != cols) {
    copy_tile(Tile::of(copy.data()), row, 1, cols);
    std::fill(copy.data() + cols, copy.data() + padded, 0.0f);
    values = copy.data();
  }
  const float largest = largest_magnitude(values, padded);
  const bool finite = std::isfinite(largest);
  if (!finite) values = std::fill_n(copy.data(), padded, 0.0f) - padded;
  const float range = finite ? std::max(largest, kSmallestRange) : 1.0f;
  constexpr int kOther = ExtensionDot::kElements;
  const auto round = elements == 2
                         ? (sums ? round_blocks<2, true> : round_blocks<2, false>)
                         : (sums ? round_blocks<kOther, true> : round_blocks<kOther, false>);
  round(target, values, blocks, kLargestInteger / range);
  return finite ? range / kLargestInteger : std::numeric_limits<float>::quiet_NaN();
}

}  // namespace rt::cpu::RT_ISA
