// Quantized weights of any format, and their values by its scalar definition.
#pragma once

#include "common/quantized_tasks.h"
#include "tensors.h"

namespace rt::testing {

struct PackedWeight {
  PackedWeight(const quantized::Format& format, int64_t rows, int64_t cols)
      : format(format),
        rows(rows),
        cols(cols),
        packed({quantized::panel_count(rows), quantized::block_count(cols), format.block_bytes()},
               UInt8) {}

  operator PackedMatrix() const { return {&packed, &format}; }
  Scalar number() const { return &format - quantized::kFormats; }

  Values values(int64_t wanted_rows, int64_t wanted_cols) const {
    const quantized::Matrix matrix = PackedMatrix(*this).matrix();
    Values values;
    for (int64_t i = 0; i < wanted_rows * wanted_cols; ++i) {
      values.push_back(matrix.weight(i / wanted_cols, i % wanted_cols));
    }
    return values;
  }
  Values values() const { return values(rows, cols); }

  // Gives every block the codes `code_word()`, and then the factors `factor(is_offset)`.
  template <class CodeWord, class Factor>
  void fill(const CodeWord& code_word, const Factor& factor) const {
    uint32_t* block = reinterpret_cast<uint32_t*>(packed.bytes());
    for (int64_t i = 0; i < packed.size(0) * packed.size(1); ++i, block += format.block_words()) {
      std::generate_n(block, format.scales_at(), code_word);
      with_type(format.factors, [&]<class T> {
        T* const factors = reinterpret_cast<T*>(block + format.scales_at());
        for (int at = 0; at < quantized::kPanelRows * (1 + format.has_offsets()); ++at) {
          factors[at] = cast<T>(factor(at >= quantized::kPanelRows));
        }
      });
    }
  }

  const quantized::Format& format;
  const int64_t rows, cols;
  const HeapTensor packed;
};

// With every code, scales of both signs, and values within [-1, 1].
inline PackedWeight random_weight(const quantized::Format& format, int64_t rows, int64_t cols) {
  const PackedWeight weight(format, rows, cols);
  weight.fill([] { return static_cast<uint32_t>(random_below(int64_t{1} << 32)); },
              [&](bool is_offset) -> float {
                const float unit = (random_below(2001) - 1000) / 1000.0f;
                if (!is_offset) return unit / (format.bits == 8 ? 256 : 32);
                return format.offsets == quantized::Offsets::Added ? unit / 2 : random_below(16);
              });
  return weight;
}

}  // namespace rt::testing
