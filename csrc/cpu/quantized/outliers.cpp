#include "cpu/quantized/outliers.h"

#include "cpu/quantized/panel.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

using namespace quantized;
using V = Vec<float>;

template <int Bits>
[[gnu::flatten]] void dequantize_columns(float* table, std::span<const uint32_t> columns,
                                         const PackedStrip strip) {
  const Format format = *strip.format;
  for (const uint32_t col : columns) {
    unrolled<kStripVectors>([&](int v) {
      const uint32_t* const block =
          strip.panels[v / kPanelVectors] + int64_t{col / kBlockCols} * format.block_words();
      const int row = v % kPanelVectors * V::kLanes;
      load_weights<Bits>(block, load_factors<Bits>(block, format, row), row, col % kBlockCols)
          .store(table + v * V::kLanes);
    });
    table += kStripWidth;
  }
}

}  // namespace

void Outliers::assign(std::span<std::vector<Outlier>> found, std::span<const int64_t> count_in_row,
                      int64_t cols, int64_t band_rows) {
  entries_ = std::move(found[0]);
  for (const auto& more : found.subspan(1))
    entries_.insert(entries_.end(), more.begin(), more.end());
  if (empty()) return;
  const int64_t rows = count_in_row.size();
  band_rows_ = band_rows;
  band_starts_.reserve(ceil_div(rows, band_rows) + 1);
  row_starts_.reserve(rows + 1), columns_.reserve(std::min<size_t>(cols, entries_.size()));
  // Of each column's latest entry in `columns_`.
  const Scratch<int64_t> places(cols);
  for (const Outlier& entry : entries_) places[entry.col] = -1;
  auto entry = entries_.begin();
  for (int64_t row = 0; row < rows; ++row) {
    if (row % band_rows == 0) band_starts_.push_back(columns_.size());
    row_starts_.push_back(entry - entries_.begin());
    const int64_t first = band_starts_.back();
    for (const auto end = entry + count_in_row[row]; entry != end; ++entry) {
      int64_t& place = places[entry->col];
      if (place < first) place = columns_.size(), columns_.push_back(entry->col);
      entry->col = place - first;
    }
    most_columns_ = std::max(most_columns_, std::ssize(columns_) - first);
  }
  row_starts_.push_back(entries_.size()), band_starts_.push_back(columns_.size());
}

void Outliers::dequantize(float* table, const PackedStrip& strip, int64_t row) const {
  const int64_t* const ends = &band_starts_[row < band_rows_ ? 0 : row / band_rows_];
  const std::span columns(columns_.data() + ends[0], columns_.data() + ends[1]);
  with_bits(*strip.format, [&]<int Bits> { dequantize_columns<Bits>(table, columns, strip); });
}

[[gnu::flatten]] void Outliers::add(float* totals, const float* table, int64_t first_row,
                                    int64_t rows) const {
  const int64_t* const starts = &row_starts_[first_row];
  const Outlier* const entries = entries_.data();
  for (int64_t row = 0; row < rows; ++row, totals += kStripWidth) {
    const Outlier *next = entries + starts[row], *const end = entries + starts[row + 1];
    if (next == end) continue;
    // Two sums take turns, or each outlier would wait for the one before.
    V sums[2][kStripVectors];
    unrolled<kStripVectors>(
        [&](int v) { sums[0][v] = V::load(totals + v * V::kLanes), sums[1][v] = 0; });
    const auto add_to = [&](V* sum, const Outlier& outlier) {
      const float* const weights = table + int64_t{outlier.col} * kStripWidth;
      unrolled<kStripVectors>(
          [&](int v) { sum[v] = fma(V::load(weights + v * V::kLanes), outlier.value, sum[v]); });
    };
    for (; end - next > 1; next += 2) add_to(sums[0], next[0]), add_to(sums[1], next[1]);
    if (next < end) add_to(sums[0], *next);
    unrolled<kStripVectors>(
        [&](int v) { (sums[0][v] + sums[1][v]).store(totals + v * V::kLanes); });
  }
}

[[gnu::flatten]] void Outliers::add_to_only_row(float* totals, const uint32_t* panel,
                                                const Format& given) const {
  const Format format = given;
  with_bits(format, [&]<int Bits> {
    for (int row = 0; row < kPanelRows; row += V::kLanes) {
      V turn = V::load(totals + row), other = 0;  // They take turns as in `add`.
      for (const Outlier& outlier : entries_) {
        const uint32_t col = columns_[outlier.col];
        const uint32_t* const block = panel + int64_t{col / kBlockCols} * format.block_words();
        const V weights = load_weights<Bits>(block, load_factors<Bits>(block, format, row), row,
                                             col % kBlockCols);
        turn = std::exchange(other, fma(weights, outlier.value, turn));
      }
      (turn + other).store(totals + row);
    }
  });
}

}  // namespace rt::cpu::RT_ISA
