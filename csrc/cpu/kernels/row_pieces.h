#pragma once

#include <vector>

#include "core/parallel.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {

struct RowPiece {
  int64_t row, first, count;
};

// Deals out the rows of a contiguous [rows, n] tensor as arrays of T. If a few long rows would
// leave most threads idle, it cuts them into pieces, which costs a second pass: `summarize`, and
// then `map`.
template <class T>
class RowPieces {
 public:
  // A thread pays for itself from `grain` elements upwards.
  RowPieces(const Tensor& input, int64_t grain)
      : input_(input), rows_(input.size(0)), length_(input.size(1)), grain_(grain) {
    const int workers = worker_count(rows_ * length_, 4 * grain);
    per_row_ = 4 * rows_ > workers ? 1 : workers / rows_;
    longest_ = ceil_div(length_, per_row_);
  }

  bool are_whole_rows() const { return per_row_ == 1; }

  // For each row, the `merge` of what `summary(x, count)` gives for its pieces.
  template <class Summary>
  auto summarize(const Summary& summary) const {
    std::vector<std::invoke_result_t<Summary, const T*, int64_t>> parts(rows_ * per_row_),
        totals(rows_);
    visit([&](const T* x, T*, const RowPiece& piece) {
      parts[piece.row * per_row_ + piece.first / longest_] = summary(x, piece.count);
    });
    for (int64_t i = 0; i < std::ssize(parts); ++i) totals[i / per_row_].merge(parts[i]);
    return totals;
  }

  // Calls `function(y, x, piece)` to fill each piece of `out`. `y` and `x` are different arrays.
  template <class Function>
  void map(const Tensor& out, const Function& function) const {
    visit([&](const T* x, T* spare, const RowPiece& piece) {
      const Tile target = tile(out, piece);
      T* const y = target.has_rows_of<T>() ? target.as<T>() : spare;
      function(y, x, piece);
      if (y == spare) copy_tile(target, Tile::of(y), 1, piece.count);
    });
  }

 private:
  Tile tile(const Tensor& tensor, const RowPiece& piece) const {
    return Tile::of(tensor, piece.row * length_ + piece.first, 0, 1);
  }

  template <class Visit>
  void visit(const Visit& visit) const {
    const auto run = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
      const Scratch<T> staging(longest_), spare(longest_);
      RowPiece piece{begin / per_row_, begin % per_row_ * longest_, 0};
      for (; begin < end; ++begin) {
        piece.count = std::min(longest_, length_ - piece.first);
        visit(row_of(tile(input_, piece), piece.count, staging.data()), spare.data(), piece);
        if ((piece.first += longest_) >= length_) piece = {piece.row + 1, 0, 0};
      }
    };
    parallel_for(rows_ * per_row_, ceil_div(grain_, longest_), run);
  }

  const Tensor& input_;
  const int64_t rows_, length_, grain_;
  int64_t per_row_, longest_;
};

}  // namespace rt::cpu::RT_ISA
