#include "cpu/quantized/micro_kernel.h"

#include "cpu/precision.h"
#include "cpu/quantized/panel.h"
#include "cpu/simd/integer_dot.h"

namespace rt::cpu::RT_ISA {
namespace {

using namespace quantized;
using V = Vec<float>;

// With fewer weights, the cost of the call outweighs what 8-bit inputs save.
constexpr int64_t kFewestWeightsFor8Bits = 1 << 16;
// Up to this many rows, 8-bit weights come from memory no faster than 16-bit inputs use them.
constexpr int64_t kMostRowsBoundByMemory = 4;

// Twelve sums hide the latency of two multipliers. Taller tiles measured slower with AVX-512.
constexpr int kMostStripRows = 6;

template <class Dot>
inline constexpr InputPacking kPacking{Dot::kInputBits, Dot::kDepth, Dot::kRows};
template <class Dot>
inline constexpr int kSteps = kBlockCols / Dot::kDepth;

template <class Dot>
struct InputBlock {
  int32_t words[kSteps<Dot>][kPacking<Dot>.integer_bytes() / kSteps<Dot> / 4];
  BlockTerms terms[Dot::kRows];
};

// The stored codes of columns 4 * quad to 4 * quad + 3, a byte each.
template <int Bits>
RT_INLINE Words load_quad(const uint32_t* block, int quad, int row) {
  const Words words = load_once(block + word_of(Bits, 4 * quad) * kPanelRows + row);
  return Bits == 8 ? words : words >> shift_of(Bits, 4 * quad) & 0x0f0f0f0f;
}

// What step `step` of a block multiplies, for the lanes from `row` on: with the codes' bias or not.
template <class Dot, int Bits, bool Biased>
RT_INLINE typename Dot::Weights load_codes(const uint32_t* block, int step, int row) {
  constexpr int kBias = Biased ? 0 : code_bias(Bits);
  const auto quad = [&](int at) __attribute__((always_inline)) {
    return load_quad<Bits>(block, at, row) ^ kBias * 0x01010101u;
  };
  if constexpr (Dot::kDepth == 2) {
    const auto halves = bit_cast<uint16_t>(load_quad<Bits>(block, step / 2, row));
    return bit_cast<int32_t>((step % 2 ? halves >> 8 : halves & 0xff) - kBias);
  } else if constexpr (Dot::kDepth == 4) {
    return quad(step);
  } else {
    return Dot::join(quad(2 * step), quad(2 * step + 1));
  }
}

// A panel as it is stored. The bias of its codes is cheaper to take out of the sums.
template <class Dot, int Bits>
struct PanelReader {
  static constexpr int kVectors = kPanelVectors;
  static constexpr bool kIsBiased = Bits == 8 && Dot::kWeightSigns != Signs::Signed;

  const uint32_t* block;
  const Format format;
  const int64_t block_words;
  Upcoming upcoming;

  RT_INLINE bool has_offsets() const { return format.has_offsets(); }
  RT_INLINE typename Dot::Weights codes(int step, int vector) const {
    return load_codes<Dot, Bits, kIsBiased>(block, step, vector * V::kLanes);
  }
  RT_INLINE Factors factors(int vector) const {
    return load_factors<Bits>(block, format, vector * V::kLanes);
  }
  RT_INLINE void look_ahead(Activations) const {
    const uintptr_t first = upcoming.next + (upcoming.next < upcoming.end ? 0 : upcoming.jump);
#pragma GCC unroll 10
    for (int at = 0; at < (Bits + 2) * kCacheLine; at += kCacheLine) {
      if (at < upcoming.pace) __builtin_prefetch(reinterpret_cast<const char*>(first + at));
    }
  }
  RT_INLINE void advance() { block += block_words, upcoming.next += upcoming.pace; }
};

// A block of a strip, unpacked once for many rows of the input.
template <class Dot>
struct UnpackedBlock {
  typename Dot::Weights codes[kSteps<Dot>][kStripVectors];
  V scales[kStripVectors], offsets[kStripVectors];
};

template <class Dot, int Bits>
struct StripReader {
  static constexpr int kVectors = kStripVectors;
  static constexpr bool kIsBiased = Bits == 8 && Dot::kWeightSigns == Signs::Unsigned;

  UnpackedStrip strip;

  RT_INLINE const UnpackedBlock<Dot>& block() const {
    return *reinterpret_cast<const UnpackedBlock<Dot>*>(strip.blocks);
  }
  RT_INLINE bool has_offsets() const { return strip.has_offsets; }
  RT_INLINE typename Dot::Weights codes(int step, int vector) const {
    return block().codes[step][vector];
  }
  RT_INLINE Factors factors(int vector) const {
    return {block().scales[vector], block().offsets[vector]};
  }
  inline void look_ahead(Activations input) {
    unrolled<kStripPanels>([&](int i) {
      const char*& at = strip.upcoming[i];
      prefetch(at);
      if (strip.pace > kCacheLine) [[unlikely]] {
        for (int more = kCacheLine; more < strip.pace; more += kCacheLine) prefetch(at + more);
      }
      at += strip.pace;
    });
    constexpr int kInputBytes = kMostStripRows / Dot::kRows * kPacking<Dot>.block_bytes();
#pragma GCC unroll 8
    for (int at = 0; at < kInputBytes; at += kCacheLine) {
      __builtin_prefetch(input.data + 2 * input.block_stride + at);
    }
  }
  RT_INLINE void advance() { strip.blocks += sizeof(UnpackedBlock<Dot>); }
};

template <class Dot, int Bits>
[[gnu::flatten]] void unpack(std::byte* unpacked, const PackedStrip& packed, int64_t blocks) {
  const PackedStrip strip = packed;
  const Format format = *strip.format;
  auto* target = reinterpret_cast<UnpackedBlock<Dot>*>(unpacked);
  for (int64_t index = 0; index < blocks; ++index, ++target) {
    unrolled<kStripVectors>([&](int v) {
      const uint32_t* const block = strip.panels[v / kPanelVectors] + index * format.block_words();
      const int row = v % kPanelVectors * V::kLanes;
      unrolled<kSteps<Dot>>([&](int step) {
        target->codes[step][v] =
            load_codes<Dot, Bits, StripReader<Dot, Bits>::kIsBiased>(block, step, row);
      });
      const Factors factors = load_factors<Bits>(block, format, row);
      target->scales[v] = factors.scales;
      if (Bits == 4 || format.has_offsets()) target->offsets[v] = factors.offsets;
    });
  }
}

// totals[Groups * Dot::kRows][kStripWidth] += input[Groups][blocks] . weights[blocks]
template <class Dot, int Bits, int Groups, class Reader>
inline void multiply_tile(float* totals, Activations input, Reader weights, int64_t blocks) {
  constexpr int kVectors = Reader::kVectors, kTotals = Groups * Dot::kRows * kVectors;
  // A small tile's steps take turns on several sums, or each would wait for the one before.
  constexpr int kChains = std::clamp(Dot::kChains / (Groups * kVectors), 1, 4);
  // The totals stay in registers too, where there is room.
  constexpr int kHeld = 2 * kTotals + 8 <= kVectorRegisters ? kTotals : 0;
  const auto total_at = [=](int i) {
    return totals + i / kVectors * kStripWidth + i % kVectors * V::kLanes;
  };
  V held[kTotals];
  unrolled<kHeld>([&](int i) { held[i] = V::load(total_at(i)); });
  const auto update = [&](int i, const auto& function) {
    if constexpr (kHeld > 0) {
      held[i] = function(held[i]);
    } else {
      function(V::load(total_at(i))).store(total_at(i));
    }
  };

  for (; blocks > 0; --blocks, input.data += input.block_stride, weights.advance()) {
    weights.look_ahead(input);
    const auto* const groups = reinterpret_cast<const InputBlock<Dot>*>(input.data);
    typename Dot::Sums sums[Groups][kVectors][kChains];
    unrolled<Groups * kVectors * kChains>([&](int i) {
      const int group = i % Groups, chain = i / Groups / kVectors;
      const bool unbiases = Reader::kIsBiased && chain == 0;
      sums[group][i / Groups % kVectors][chain] =
          Dot::start(unbiases ? groups[group].terms[0].unbias : 0);
    });
#pragma GCC unroll 16
    for (int step = 0; step < kSteps<Dot>; ++step) {
      typename Dot::Weights codes[kVectors];
      unrolled<kVectors>([&](int v) { codes[v] = weights.codes(step, v); });
      unrolled<Groups * kVectors>([&](int i) {
        typename Dot::Sums& sum = sums[i / kVectors][i % kVectors][step % kChains];
        const int32_t* const words = groups[i / kVectors].words[step];
        if constexpr (kVectors == 1 && requires { &Dot::add_once; }) {
          sum = Dot::add_once(sum, codes[0], words);
        } else {
          sum = Dot::add(sum, codes[i % kVectors], words);
        }
      });
    }
    Factors factors[kVectors];
    unrolled<kVectors>([&](int v) { factors[v] = weights.factors(v); });
    unrolled<Groups * Dot::kRows>([&](int row) {
      const BlockTerms terms = groups[row / Dot::kRows].terms[row % Dot::kRows];
      unrolled<kVectors>([&](int v) {
        Words sum = 0;
        unrolled<kChains>([&](int chain) {
          sum = sum + Dot::total(sums[row / Dot::kRows][v][chain], row % Dot::kRows);
        });
        update(row * kVectors + v, [&](V total) {
          total = fma(convert<float>(sum) * terms.step, factors[v].scales, total);
          return Bits == 4 ? fma(factors[v].offsets, terms.sum, total) : total;
        });
      });
    });
    if (Bits == 8 && weights.has_offsets()) [[unlikely]] {
      unrolled<kTotals>([&](int i) {
        const int row = i / kVectors;
        const float sum = groups[row / Dot::kRows].terms[row % Dot::kRows].sum;
        update(i, [&](V total) { return fma(factors[i % kVectors].offsets, sum, total); });
      });
    }
  }
  unrolled<kHeld>([&](int i) { held[i].store(total_at(i)); });
}

template <class Dot, int Bits, int Groups>
[[gnu::flatten]] void multiply_strip(float* totals, Activations input, const UnpackedStrip& strip,
                                     int64_t blocks) {
  multiply_tile<Dot, Bits, Groups>(totals, input, StripReader<Dot, Bits>{strip}, blocks);
}

template <class Dot, int Bits, int Groups>
[[gnu::flatten]] void multiply_panel(float* totals, Activations input, const uint32_t* panel,
                                     const Format& format, const Upcoming& upcoming,
                                     int64_t blocks) {
  const auto multiply = [&](const Format& known, int64_t pace) {
    const Upcoming paced{upcoming.next, upcoming.end, upcoming.jump, pace};
    const PanelReader<Dot, Bits> reader{panel, known, known.block_words(), paced};
    multiply_tile<Dot, Bits, Groups>(totals, input, reader, blocks);
  };
  // In the lowest tile, the branches on the format and the pace are a quarter of the instructions.
  if constexpr (Groups == 1) {
    constexpr const Format& kUsual = Bits == 4 ? kInt4 : kInt8;
    if (&format == &kUsual && upcoming.pace == kUsual.block_bytes())
      return multiply(kUsual, kUsual.block_bytes());
  }
  multiply(format, upcoming.pace);
}

template <class Dot, int Bits>
constexpr MicroKernel describe() {
  static_assert(sizeof(InputBlock<Dot>) == kPacking<Dot>.block_bytes());
  constexpr int kSumRegisters = sizeof(typename Dot::Sums) / kVectorBytes;
  // The sums fill what registers the weights, the input and a product leave.
  constexpr int kSpare =
      kVectorRegisters - kStripVectors * sizeof(typename Dot::Weights) / kVectorBytes - 2;
  constexpr int kGroups =
      std::min(kMostStripRows / Dot::kRows, kSpare / (kStripVectors * kSumRegisters));
  constexpr int kPanelGroups = std::min(kMostTileRows / Dot::kRows, kPanelTileSums / kSumRegisters);
  return {.packing = kPacking<Dot>,
          .tile_rows = kGroups * Dot::kRows,
          .unpacked_block_bytes = sizeof(UnpackedBlock<Dot>),
          .unpack = unpack<Dot, Bits>,
          .multiply_strip = multiply_strip<Dot, Bits, kGroups>,
          .panel_groups = kPanelGroups,
          .multiply_panel = []<int... Group>(std::integer_sequence<int, Group...>) {
            return std::array<MicroKernel::MultiplyPanel, kMostTileRows>{
                multiply_panel<Dot, Bits, Group + 1>...};
          }(std::make_integer_sequence<int, kPanelGroups>{})};
}

template <class Dot, int Bits>
inline constexpr MicroKernel kMicroKernel = describe<Dot, Bits>();

// The first that the processor has and that suits. The last always does.
template <int Bits, class Dot, class... Others>
const MicroKernel& first_of(DotList<Dot, Others...>, int fewest_input_bits, int64_t rows) {
  if constexpr (sizeof...(Others) == 0) {
    return kMicroKernel<Dot, Bits>;
  } else {
    if constexpr (Bits <= Dot::kMostWeightBits) {
      if (Dot::kInputBits >= fewest_input_bits && Dot::kRows <= rows && Dot::is_available()) {
        return kMicroKernel<Dot, Bits>;
      }
    }
    return first_of<Bits>(DotList<Others...>{}, fewest_input_bits, rows);
  }
}

}  // namespace

const MicroKernel& micro_kernel_for(const Format& format, int64_t weights, int64_t rows) {
  const bool bytes_pay =
      weights >= kFewestWeightsFor8Bits && (format.bits == 4 || rows > kMostRowsBoundByMemory);
  const int input_bits = bytes_pay && !WideInputs::are_on() ? 8 : 16;
  return with_bits(format, [&]<int Bits>() -> const MicroKernel& {
    return first_of<Bits>(IntegerDots{}, input_bits, rows);
  });
}

}  // namespace rt::cpu::RT_ISA
