#pragma once

#include "core/parallel.h"
#include "cpu/quantized/outliers.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {

// A matmul's whole input, as one kind of micro-kernel reads it. Each `together` rows are
// interleaved, so that it reads one stream.
class RoundedInput {
 public:
  RoundedInput(const Tensor& input, InputPacking packing, int64_t together, int64_t band_rows)
      : packing_(packing),
        rows_(round_up(input.size(0), packing.rows)),
        blocks_(quantized::block_count(input.size(1))),
        together_(round_up(together, packing.rows)),
        row_bytes_(packing.block_bytes() / packing.rows),
        bytes_(rows_ * blocks_ * row_bytes_) {
    const Tile source = Tile::matrix(input);
    const int64_t rows = input.size(0), cols = input.size(1);
    const int workers = worker_count(rows, ceil_div(kElementGrain, cols));
    std::vector<std::vector<Outlier>> found(workers);
    const Scratch<int64_t> counts(rows);
    run_workers(workers, [&](int worker) {
      std::vector<Outlier> own;
      const int64_t end = rows * (worker + 1) / workers;
      for (int64_t row = rows * worker / workers; row < end; ++row) {
        const size_t before = own.size();
        round_activations(at(row, 0), at(std::min(row + together_, end - 1), 0), packing,
                          row % packing.rows, source.at(row, 0), cols, own);
        counts[row] = own.size() - before;
      }
      found[worker] = std::move(own);
    });
    outliers_.assign(found, std::span(counts.data(), rows), cols, band_rows);
    // The last row also fills up its group.
    for (int64_t row = rows; row < rows_; ++row) {
      round_activations(at(row, 0), at(row, 0), packing, row % packing.rows, source.at(rows - 1, 0),
                        cols, found[0]);
    }
  }

  // From the group that has this row, to the end of the rows that are interleaved with it.
  Activations at(int64_t row, int64_t block) const {
    const int64_t first = row < together_ ? 0 : row - row % together_;
    const int64_t stride = std::min(together_, rows_ - first) * row_bytes_;
    const int64_t before = first * blocks_ + ((row - first) & -packing_.rows);
    return {&bytes_[before * row_bytes_ + block * stride], stride};
  }
  const Outliers& outliers() const { return outliers_; }

 private:
  const InputPacking packing_;
  const int64_t rows_, blocks_, together_, row_bytes_;
  const Scratch<std::byte> bytes_;
  Outliers outliers_;
};

}  // namespace rt::cpu::RT_ISA
