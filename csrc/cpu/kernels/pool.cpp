// Pooling is separable: a window's rows are combined first, a whole line of the image at a time,
// and then its columns. Vectors run along the channels, so that every kind of window is as fast.
#include "core/parallel.h"
#include "cpu/caches.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// Pools one row of output from lines whose positions have `depth` channels each.
template <ReduceOp Op, class T>
class RowPooler {
  using V = Vec<T>;
  using Reducer = functors::Reducer<Op>;

 public:
  RowPooler(const PoolTask& task, int64_t depth)
      : task_(task),
        depth_(depth),
        length_(task.input.size(3) * depth),
        line_(length_ + V::kLanes),
        staging_(length_) {}

  // `lines` begins at the window's first. Up to a vector is written past the row's end.
  [[gnu::flatten]] void operator()(T* out, Tile lines, const PoolWindow& window) const {
    lines.row_stride *= task_.dilation[0];
    fill_padded(line_.data(), length_ + 1, Reducer::template identity<T>());
    const int64_t at_once = lines.has_rows_of<T>() ? window.count : 1;
    for (int64_t row = 0; row < window.count; row += at_once) {
      fold_columns<Op>(line_.data(), row_of(lines.at(row, 0), length_, staging_.data()),
                       lines.row_stride, at_once, length_);
    }
    const T* const line = line_.data();
    const int64_t depth = depth_, step = task_.dilation[1] * depth, row_divisor = window.divisor;
    for (const PoolWindow columns : task_.windows[1]) {
      for (int64_t channel = 0; channel < depth; channel += V::kLanes) {
        const T* x = line + columns.first * depth + channel;
        V total = V::load(x);
        for (int64_t i = 1; i < columns.count; ++i)
          total = Reducer::combine(total, V::load(x + i * step));
        (Op == ReduceOp::Sum ? total / (row_divisor * columns.divisor) : total)
            .store(out + channel);
      }
      out += depth;
    }
  }

 private:
  const PoolTask& task_;
  const int64_t depth_, length_;
  const Scratch<T> line_, staging_;
};

template <ReduceOp Op, class T>
void pool_channels_last(const PoolTask& task) {
  const int64_t depth = task.input.size(1);
  const int64_t height = task.input.size(2), out_height = task.out.size(2);
  const int64_t length = task.input.size(3) * depth, out_length = task.out.size(3) * depth;
  const int64_t grain = ceil_div(kElementGrain / 2, length);
  parallel_for(task.out.size(0) * out_height, grain, [&](int64_t begin, int64_t end) {
    const RowPooler<Op, T> pool_row(task, depth);
    const Scratch<T> result(out_length + Vec<T>::kLanes);
    for (int64_t job = begin; job < end; ++job) {
      const PoolWindow& window = task.windows[0][job % out_height];
      const int64_t first_line = job / out_height * height + window.first;
      pool_row(result.data(), Tile::of(task.input, first_line * length, length, 1), window);
      copy_tile(Tile::of(task.out, job * out_length, 0, 1), Tile::of(result.data()), 1, out_length);
    }
  });
}

// The first line that some of the windows cover, and how many lines they span.
std::pair<int64_t, int64_t> lines_under(std::span<const PoolWindow> windows, int64_t dilation) {
  int64_t first = INT64_MAX, last = 0;
  for (const PoolWindow& window : windows) {
    first = std::min(first, window.first);
    last = std::max(last, window.first + (window.count - 1) * dilation);
  }
  return {first, last - first + 1};
}

// A vector's worth of planes is transposed to channels-last, in bands that stay in the L1 cache.
template <ReduceOp Op, class T>
void pool_planes(const PoolTask& task) {
  constexpr int kLanes = Vec<T>::kLanes;
  const int64_t planes = task.input.size(0) * task.input.size(1);
  const int64_t height = task.input.size(2), width = task.input.size(3);
  const int64_t out_height = task.out.size(2), out_width = task.out.size(3);
  const int64_t lines_in_cache = caches().l1_bytes / 2 / (width * kVectorBytes);
  const int64_t band =
      std::min(std::max<int64_t>(lines_in_cache * out_height / height, 2), out_height);
  const int64_t bands = ceil_div(out_height, band), jobs = ceil_div(planes, kLanes) * bands;
  const int64_t grain = ceil_div(kElementGrain / 2 * jobs, task.input.numel());
  parallel_for(jobs, grain, [&](int64_t begin, int64_t end) {
    const RowPooler<Op, T> pool_row(task, kLanes);
    const Scratch<T> results(band * out_width * kLanes);
    for (int64_t job = begin; job < end; ++job) {
      const int64_t plane = job / bands * kLanes, lanes = std::min<int64_t>(kLanes, planes - plane);
      const int64_t first_row = job % bands * band, rows = std::min(band, out_height - first_row);
      const auto windows = std::span(task.windows[0]).subspan(first_row, rows);
      const auto [first_line, lines] = lines_under(windows, task.dilation[0]);
      const Scratch<T> block(lines * width * kLanes);
      if (lanes < kLanes) fill_padded(block.data(), lines * width * kLanes, 0);
      copy_tile(Tile::of(block.data(), kLanes),
                Tile::of(task.input, (plane * height + first_line) * width, 1, height * width),
                lines * width, lanes);
      for (int64_t row = 0; row < rows; ++row) {
        pool_row(&results[row * out_width * kLanes],
                 Tile::of(block.data(), width * kLanes).at(windows[row].first - first_line, 0),
                 windows[row]);
      }
      const int64_t offset = (plane * out_height + first_row) * out_width;
      copy_tile(Tile::of(task.out, offset, 1, out_height * out_width),
                Tile::of(results.data(), kLanes), rows * out_width, lanes);
    }
  });
}

template <ReduceOp Op, class T>
void pool(const PoolTask& task) {
  const bool planar = task.input.is_contiguous() && task.out.is_contiguous();
  planar ? pool_planes<Op, T>(task) : pool_channels_last<Op, T>(task);
}

}  // namespace

void VectorKernels::run(const PoolTask& task) const {
  with_float_type(task.out.dtype(), [&]<class T> {
    task.op == ReduceOp::Max ? pool<ReduceOp::Max, T>(task) : pool<ReduceOp::Sum, T>(task);
  });
}

}  // namespace rt::cpu::RT_ISA
