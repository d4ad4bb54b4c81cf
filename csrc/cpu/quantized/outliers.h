// The part of a quantized matmul that is done in floats: the input's outliers times their weights.
//
// Rows tend to have their outliers in the same few columns, so those are dequantized once for each
// band of rows.
#pragma once

#include "cpu/quantized/micro_kernel.h"

namespace rt::cpu::RT_ISA {

class Outliers {
 public:
  // `found` has them from the first row to the last, and in a row from left to right.
  void assign(std::span<std::vector<Outlier>> found, std::span<const int64_t> count_in_row,
              int64_t cols, int64_t band_rows);

  bool empty() const { return entries_.empty(); }
  // The floats that `dequantize` writes at most.
  int64_t table_size() const { return most_columns_ * kStripWidth; }

  // Fills `table` for the band that has this row.
  void dequantize(float* table, const PackedStrip& strip, int64_t row) const;
  // To the totals of some of that band's rows.
  void add(float* totals, const float* table, int64_t first_row, int64_t rows) const;
  // Both at once, for one panel of an input with one row.
  void add_to_only_row(float* totals, const uint32_t* panel, const quantized::Format& format) const;

 private:
  std::vector<Outlier> entries_;                   // With places in the table for their columns.
  std::vector<int64_t> row_starts_, band_starts_;  // In `entries_`, and in `columns_`.
  std::vector<uint32_t> columns_;
  int64_t band_rows_ = 0, most_columns_ = 0;
};

}  // namespace rt::cpu::RT_ISA
