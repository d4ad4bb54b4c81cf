// The order in which a reduction reads its input. It never depends on the thread count.
#pragma once

#include "common/loop_nest.h"
#include "core/parallel.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {

// The outputs are cut into strips along the innermost kept loop, and the reduced elements into
// blocks along the innermost reduced loop. Vectors run along a block or across a strip, whichever
// is contiguous. With few strips, the blocks are also split into segments, for more parallelism.
class ReductionWalk {
 public:
  static constexpr int64_t kStrip = 1024;

  struct Strip {
    Tile input;  // A row per reduced element, a column per output.
    int64_t out_offset, width;
    // Narrow rows that follow each other in memory are read several at a time, as one row. Column
    // i of that belongs to output i % width.
    int64_t columns;
  };

  ReductionWalk(const ReduceTask& task, int lanes);

  Tile output_tile(const Tensor& tensor, const Strip& strip) const {
    return Tile::of(tensor, strip.out_offset, 0, kept_[0].stride[kOutput]);
  }

  // A Reduction has `Totals`, with room for kStrip columns and a vector more, and:
  //   reduce(totals, strip, first_block, last_block), which sets a total for each column;
  //   merge(totals, more, first, count), which combines `count` of `more`, from `first` on, into
  //     the first totals, and may spoil the rest of a vector;
  //   finish(totals, strip).
  template <class Reduction>
  void run(Reduction& reduction) const {
    using Totals = typename Reduction::Totals;
    const int64_t strips = strips_per_run_ * kept_.count(1);
    const int64_t blocks = blocks_per_run_ * reduced_.count(1);
    const int64_t strip_work = strip_ * reduced_.count();
    const int64_t segments = std::max<int64_t>(
        1, std::min({kEnoughTasks / strips, strip_work / (2 * kElementGrain), blocks}));
    const Scratch<Totals> partials(segments > 1 ? strips * segments : 0);

    const int64_t grain = ceil_div(2 * kElementGrain * segments, strip_work);
    parallel_for(strips * segments, grain, [&](int64_t begin, int64_t end) {
      Totals local;
      for (int64_t job = begin; job < end; ++job) {
        const Strip strip = strip_at(job / segments);
        const int64_t segment = job % segments;
        Totals& totals = segments > 1 ? partials[job] : local;
        reduction.reduce(totals, strip, blocks * segment / segments,
                         blocks * (segment + 1) / segments);
        for (int64_t half = strip.columns / 2; half >= strip.width; half /= 2) {
          reduction.merge(totals, totals, half, half);
        }
        if (segments == 1) reduction.finish(totals, strip);
      }
    });
    for (int64_t index = 0; segments > 1 && index < strips; ++index) {
      const Strip strip = strip_at(index);
      Totals* const totals = &partials[index * segments];
      for (int64_t segment = 1; segment < segments; ++segment) {
        reduction.merge(*totals, totals[segment], 0, strip.width);
      }
      reduction.finish(*totals, strip);
    }
  }

  // Shows a block as arrays of T: to `along(column, x, count)`, or to `across(x, stride, rows)` if
  // vectors run across the strip. `neutral(column)` is an element that changes no total.
  // Wide rows are shown `Rows` at a time, which the prefetchers can follow.
  template <class T, int64_t Rows = 8, class Along, class Across, class Neutral>
  void read(const Strip& strip, int64_t block, const Along& along, const Across& across,
            const Neutral& neutral) const {
    alignas(64) T staging[std::max(kRowBlock, Rows * kStrip)];
    const int64_t run = block / blocks_per_run_, first = block % blocks_per_run_ * block_;
    const int64_t count = std::min(block_, reduced_[0].size - first);
    Tile input = strip.input.moved(reduced_.offsets(run, 1)[kInput]).at(first, 0);
    if (!across_) {
      const bool in_place = input.transposed().has_rows_of<T>();
      for (int64_t i = 0; i < strip.width; ++i) {
        along(i,
              in_place ? input.as<T>() + i * input.col_stride
                       : row_of(input.at(0, i).transposed(), count, staging),
              count);
      }
      return;
    }
    input.row_stride *= joined_;
    const int64_t height = count / joined_;
    const int64_t at_once = std::max(Rows, 2048 / strip.columns);
    for (int64_t row = 0; row < height; row += at_once) {
      const int64_t rows = std::min(at_once, height - row);
      const Tile x = rows_of(input.at(row, 0), rows, strip.columns, staging);
      across(x.as<T>(), x.row_stride, rows);
    }
    if (const int64_t rest = count % joined_ * strip.width) {
      copy_tile(Tile::of(staging), input.at(height, 0), 1, rest);
      for (int64_t i = rest; i < strip.columns; ++i) staging[i] = neutral(i);
      across(staging, 0, 1);
    }
  }

 private:
  enum { kInput, kOutput };  // The operands of the loop nests.
  static constexpr int64_t kRowBlock = 8192, kColumnBlock = 64, kEnoughTasks = 64;

  Strip strip_at(int64_t index) const;

  const ReduceTask& task_;
  LoopNest kept_, reduced_;
  bool across_;
  int64_t joined_ = 1;  // How many rows are read as one: a power of two.
  int64_t block_, blocks_per_run_, strip_, strips_per_run_;
};

// The reduction of floats by ReduceOp::Product.
void multiply_out(const ReduceTask& task);

}  // namespace rt::cpu::RT_ISA
