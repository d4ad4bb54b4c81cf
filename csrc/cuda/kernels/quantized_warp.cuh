// A warp's share of a quantized matmul, on the tensor cores.
//
// They multiply the input by the codes, which both half types hold exactly, and sum in float32. A
// block's scale, and its offset times the sum of the input, are applied to that in float32.
//
// The weights are mma's `a`, and the input's rows the columns of `b`. Features and depth may be in
// any order, so a lane takes what lies together in memory: 8 columns of two neighbouring features,
// and the same columns of one row of the input. When a panel is cut into parts, each part of the
// lanes has another block of weights, and only the squares on the diagonal of `d` mean anything.
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/quantized_format.cuh"
#include "cuda/kernels/quantized_geometry.h"

namespace rt::cuda {

inline constexpr int kLaneCols = 8;

// A lane's columns of one row of the input, as terms of a half type that add up to them.
template <class T>
struct InputColumns {
  static constexpr int kTerms = sizeof(T) == 4 ? 3 : 1, kWidth = kPackWidth<T>;
  using Half = std::conditional_t<sizeof(T) == 4, BFloat16, T>;

  Pack<T, kWidth> packs[kLaneCols / kWidth];

  static RT_DEVICE InputColumns load(const T* first) {
    InputColumns columns;
#pragma unroll
    for (int i = 0; i < kLaneCols / kWidth; ++i)
      columns.packs[i] = load_pack<kWidth>(first + i * kWidth, 0);
    return columns;
  }

  // Zeros from `depth` on.
  static RT_DEVICE InputColumns gather(const T* row, uint32_t stride, uint32_t col,
                                       uint32_t depth) {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
    constexpr int kPerWord = 4 / sizeof(T);
    InputColumns columns = {};
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i) {
      const uint32_t bits =
          col + i < depth ? reinterpret_cast<const Bits*>(row)[(col + i) * stride] : 0;
      columns.packs[i / kWidth].words[i % kWidth / kPerWord] |= bits << i % kPerWord * 16;
    }
    return columns;
  }

  // A word of each load.
  RT_DEVICE uint32_t digest() const {
    return packs[0].words[0] | packs[kLaneCols / kWidth - 1].words[0];
  }

  // Three bfloat16 have all 24 bits of a float. Cutting them off, unlike rounding, cannot overflow.
  // The smallest term comes first, so that it is not lost in a larger sum.
  RT_DEVICE void split(uint32_t (&terms)[kTerms][2][2]) const {
#pragma unroll
    for (int pair = 0; pair < kLaneCols / 2; ++pair) {
      if constexpr (kTerms == 1) {
        terms[0][pair / 2][pair % 2] = packs[0].words[pair];
      } else {
        float low = packs[pair / 2][pair % 2 * 2], high = packs[pair / 2][pair % 2 * 2 + 1];
#pragma unroll
        for (int term = kTerms - 1; term >= 0; --term) {
          terms[term][pair / 2][pair % 2] =
              __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
          low -= __uint_as_float(__float_as_uint(low) & 0xffff0000);
          high -= __uint_as_float(__float_as_uint(high) & 0xffff0000);
        }
      }
    }
  }
};

// Two of the four stored codes in `bytes`, as halves. Under the exponent of 1024 in float16, or of
// 128 in bfloat16, a byte is added to that power of two.
template <class Half, int Bits>
RT_DEVICE uint32_t pair_of_codes(uint32_t bytes, int pair) {
  constexpr uint32_t kPower = std::is_same_v<Half, Float16> ? 0x6400 : 0x4300, kMinus = 0x8000;
  const uint32_t selectors = pair == 0 ? 0x5150 : 0x5352;
  if constexpr (std::is_same_v<Half, BFloat16> && Bits == 8) {
    // It has room for seven bits. The eighth says whether to take away 128 or 256.
    constexpr uint32_t kPowers = (kMinus | kPower) << 16 | kPower;
    return add_pairs<Half>(__byte_perm(bytes & 0x7f7f7f7f, kPowers, selectors),
                           __byte_perm(~bytes & 0x80808080, kPowers, selectors + 0x2020));
  } else {
    constexpr uint32_t kExcess = kMinus | kPower | quantized::code_bias(Bits);
    return add_pairs<Half>(__byte_perm(bytes, kPower, selectors), kExcess << 16 | kExcess);
  }
}

// A lane's two features in one block: weight = scale * (code - zero) + offset.
struct LaneWeights {
  uint32_t codes[2][4];  // As mma's `a`, for the first four columns and the last.
  float scales[2], zeros[2], offsets[2];
};

// The same, as they are stored.
template <class Known>
struct StoredWeights {
  using Factors = Pack<typename Known::Factor, 2>;
  static constexpr int kWords = kLaneCols * Known::kBits / 32;

  uint32_t codes[kWords][2];
  Factors scales, offsets;

  // Where a lane's words begin in a block. `feature` is even, and `quarter` says which columns.
  static RT_DEVICE uint32_t codes_at(uint32_t feature, uint32_t quarter) {
    return quarter * kWords * quantized::kPanelRows + feature;
  }
  static RT_DEVICE uint32_t scales_at(uint32_t feature) {
    return Known::kScalesAt + feature / Factors::kPerWord;
  }

  RT_DEVICE void load(const uint32_t* own_codes, const uint32_t* own_scales) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) stream(codes[i], own_codes + i * quantized::kPanelRows);
    stream(scales.words, own_scales);
    if (Known::kHasOffsets)
      stream(offsets.words, own_scales + (Known::kOffsetsAt - Known::kScalesAt));
  }

  // A word of each load.
  RT_DEVICE uint32_t digest() const {
    return codes[0][0] | codes[kWords - 1][0] | scales.words[0] |
           (Known::kHasOffsets ? offsets.words[0] : 0);
  }

  template <class Half>
  RT_DEVICE LaneWeights unpack() const {
    LaneWeights weights = {};
#pragma unroll
    for (int f = 0; f < 2; ++f) {
#pragma unroll
      for (int four = 0; four < 2; ++four) {
        const uint32_t bytes = Known::four_codes(codes[four % kWords][f], 4 * four);
        weights.codes[four][f] = pair_of_codes<Half, Known::kBits>(bytes, 0);
        weights.codes[four][f + 2] = pair_of_codes<Half, Known::kBits>(bytes, 1);
      }
      weights.scales[f] = scales[f];
      if (Known::kHasOffsets)
        (Known::kHasZeroPoints ? weights.zeros : weights.offsets)[f] = offsets[f];
    }
    return weights;
  }

 private:
  // Weights are read once, and should not push the input out of the caches.
  static RT_DEVICE void stream(uint32_t (&words)[1], const uint32_t* from) {
    words[0] = __ldcs(from);
  }
  static RT_DEVICE void stream(uint32_t (&words)[2], const uint32_t* from) {
    const uint2 both = __ldcs(reinterpret_cast<const uint2*>(from));
    words[0] = both.x, words[1] = both.y;
  }
};

// What a lane reads.
template <class T, int Tiles>
struct LaneOperands {
  const uint32_t* panel;
  int format;
  uint32_t feature, quarter, part;
  const T* rows[Tiles];
};

template <class T, int Tiles>
class WarpSums {
 public:
  using Operands = LaneOperands<T, Tiles>;

  float totals[Tiles][4] = {};  // As mma's `d`.

  // Every geometry.warps-th run, from `turn` on.
  template <class Known>
  RT_DEVICE void add_runs(const Operands& lane, const QuantizedGeometry& geometry, uint32_t turn) {
    using Stored = StoredWeights<Known>;
    const uint32_t first = (turn * geometry.parts + lane.part) * kRun;
    const uint32_t step = geometry.warps * geometry.parts * kRun;
    const uint32_t* const block = lane.panel + size_t{first} * Known::kWords;
    const uint32_t* codes = block + Stored::codes_at(lane.feature, lane.quarter);
    const uint32_t to_scales =
        Stored::scales_at(lane.feature) - Stored::codes_at(lane.feature, lane.quarter);
    const T* inputs[Tiles];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile)
      inputs[tile] = lane.rows[tile] + (first * kCols + lane.quarter * kLaneCols);

    // A whole run of the widest operands would take too many registers.
    constexpr int kAtOnce =
        sizeof(typename Known::Factor) == 4 || sizeof(T) * Tiles > 4 ? kRun / 2 : kRun;
    const uint32_t zero = geometry.parts >> 8;  // Which the compiler cannot know.
#pragma unroll 1
    for (; turn < geometry.runs; turn += geometry.warps) {
#pragma unroll 1
      for (int k = 0; k < kRun; k += kAtOnce)
        add_blocks<Known, kAtOnce>(codes, codes + to_scales, inputs, k, zero);
      codes += step * Known::kWords;
#pragma unroll
      for (const T*& input : inputs) input += step * kCols;
    }
  }

  // One turn of the rest.
  RT_DEVICE void add_rest(const Operands& lane, const QuantizedGeometry& geometry, uint32_t turn,
                          uint32_t depth, uint32_t col_stride) {
    const uint32_t index = (geometry.runs * kRun + turn) * geometry.parts + lane.part;
    Input inputs[Tiles];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile)
      inputs[tile] = Input::gather(lane.rows[tile], col_stride,
                                   index * kCols + lane.quarter * kLaneCols, depth);
    LaneWeights weights;
    with_format(lane.format, [&]<class Known> {
      // Past the end, any weights will do for the input's zeros.
      const uint32_t* const block =
          lane.panel + size_t{index * kCols < depth ? index : 0} * Known::kWords;
      StoredWeights<Known> stored;
      stored.load(block + stored.codes_at(lane.feature, lane.quarter),
                  block + stored.scales_at(lane.feature));
      weights = stored.template unpack<Half>();
    });
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) add<true, true>(totals[tile], weights, inputs[tile]);
  }

 private:
  using Input = InputColumns<T>;
  using Half = typename Input::Half;
  static constexpr int kRun = QuantizedGeometry::kRunBlocks, kCols = quantized::kBlockCols;

  // Left to itself, ptxas interleaves the blocks. To find the registers it then spills, or puts off
  // loads until earlier ones have arrived, so that a warp waits for memory several times over. A
  // branch before each block, which is never taken but seems to depend on every load, stops both.
  template <class Known, int Count>
  RT_DEVICE void add_blocks(const uint32_t* codes, const uint32_t* scales,
                            const T* const (&rows)[Tiles], int first, uint32_t zero) {
    StoredWeights<Known> stored[Count];
    Input inputs[Count][Tiles];
    uint32_t digest = 0;
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      stored[k].load(codes + (first + k) * Known::kWords, scales + (first + k) * Known::kWords);
      digest |= stored[k].digest();
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        inputs[k][tile] = Input::load(rows[tile] + (first + k) * kCols);
        digest |= inputs[k][tile].digest();
      }
    }
    const uint32_t never = __shfl_sync(0xffffffff, digest & zero, 0);
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      if (never == k + 1u) return;
      const LaneWeights weights = stored[k].template unpack<Half>();
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        add<Known::kHasZeroPoints, Known::kHasOffsets && !Known::kHasZeroPoints>(
            totals[tile], weights, inputs[k][tile]);
      }
    }
  }

  template <bool HasZeros, bool HasOffsets>
  static RT_DEVICE void add(float (&totals)[4], const LaneWeights& weights, const Input& input) {
    constexpr uint32_t kOnes = std::is_same_v<Half, Float16> ? 0x3c003c00 : 0x3f803f80;
    const uint32_t ones[4] = {kOnes, kOnes, kOnes, kOnes};
    uint32_t terms[Input::kTerms][2][2];
    input.split(terms);
    float dots[4] = {}, sums[4] = {};
#pragma unroll
    for (int i = 0; i < 2 * Input::kTerms; ++i) {
      mma<Half>(dots, weights.codes[i % 2], terms[i / 2][i % 2]);
      if (HasZeros || HasOffsets) mma<Half>(sums, ones, terms[i / 2][i % 2]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (HasZeros) dots[i] = fmaf(sums[i], -weights.zeros[i / 2], dots[i]);
      totals[i] = fmaf(dots[i], weights.scales[i / 2], totals[i]);
      if (HasOffsets) totals[i] = fmaf(sums[i], weights.offsets[i / 2], totals[i]);
    }
  }
};

}  // namespace rt::cuda
