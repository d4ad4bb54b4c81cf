#pragma once

#include "common/loop_nest.h"
#include "core/parallel.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

// Cuts operands that broadcast to the first one into matching two-dimensional tiles.
class TileWalk {
 public:
  // Null operands are skipped. A tile has at most `capacity` elements, a power of two.
  TileWalk(std::span<const Tensor* const> operands, int64_t capacity)
      : operands_(operands),
        nest_(LoopNest::over(operands[0]->shape(), operands.data(), operands.size())) {
    nest_.simplify(0);
    int64_t widest = capacity;
    const int across = transposed_level();
    if (across) nest_.swap(1, across);
    for (int level = 2; level < nest_.depth(); ++level) {
      const bool tiny = nest_[0].size * nest_[1].size < (across ? 64 : 128);
      if (tiny && nest_[level].size > nest_[1].size) nest_.swap(1, level);
    }
    if (across) {
      // Square tiles use whole cache lines of both layouts.
      widest = std::max<int64_t>(64, capacity / std::bit_ceil<uint64_t>(nest_[1].size));
      widest = std::min(widest, capacity);
    }
    set_tile(capacity, widest);
  }

  void set_tile(int64_t capacity, int64_t widest) {
    cols_ = std::min(nest_[0].size, widest);
    rows_ = std::min(nest_[1].size, capacity / cols_);
  }

  // Whether rows are at least this long, and every operand is contiguous or constant along them.
  bool has_runs_of(int64_t length) const {
    return nest_[0].size >= length && std::ranges::max(nest_[0].stride) <= 1;
  }

  // Calls `visit(tiles, rows, cols)` for every tile, in parallel, with one Tile per operand.
  template <class Visit>
  void run(int64_t grain, const Visit& visit) const {
    const int64_t width = nest_[0].size, height = nest_[1].size;
    const int64_t across = ceil_div(width, cols_), down = ceil_div(height, rows_);
    const int64_t count = across * down * nest_.count(2);
    parallel_for(count, ceil_div(grain, rows_ * cols_), [&](int64_t begin, int64_t end) {
      int64_t col = begin % across * cols_, row = begin / across % down * rows_;
      int64_t plane = begin / across / down;
      LoopNest::Offsets offsets = nest_.offsets(plane, 2);
      Tile tiles[LoopNest::kMaxOperands];
      for (; begin < end; ++begin) {
        for (size_t i = 0; i < operands_.size(); ++i) {
          if (!operands_[i]) continue;
          tiles[i] = Tile::of(*operands_[i], offsets[i], nest_[1].stride[i], nest_[0].stride[i])
                         .at(row, col);
        }
        visit(tiles, std::min(rows_, height - row), std::min(cols_, width - col));
        if ((col += cols_) < width) continue;
        col = 0;
        if ((row += rows_) < height) continue;
        row = 0;
        offsets = nest_.offsets(++plane, 2);
      }
    });
  }

 private:
  // The outer loop along which a strided input is contiguous, or 0.
  int transposed_level() const {
    for (size_t i = 1; i < operands_.size(); ++i) {
      for (int level = 1; nest_[0].stride[i] > 1 && level < nest_.depth(); ++level) {
        if (nest_[level].stride[i] == 1) return level;
      }
    }
    return 0;
  }

  std::span<const Tensor* const> operands_;
  LoopNest nest_;
  int64_t rows_, cols_;
};

}  // namespace rt::cpu::RT_ISA
