#include "core/parallel.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/tile.h"
#include "cpu/math/math.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_LEVEL {
namespace {

constexpr int64_t kGrain = kElementGrain / 4;

template <class T>
[[gnu::flatten]] void softmax_rows(const SoftmaxTask& task, int64_t begin, int64_t end) {
  using V = Vec<T>;
  const int64_t count = task.input.size(1);
  const Scratch<T> staging(count), powers(count);
  for (int64_t row = begin; row < end; ++row) {
    const Tile out = Tile::of(task.out, row * count, 0, 1);
    const T* x = row_of(Tile::of(task.input, row * count, 0, 1), count, staging.data());
    T* y = out.has_rows_of<T>() ? out.as<T>() : powers.data();
    const V largest = fold_row<ReduceOp::Max>(x, count);
    map_row(y, count, [&](V value) { return exp(value - largest); }, x);
    const T total = sum_long_row<ReduceOp::Sum>(y, count);
    if (task.logarithm) {
      const V log_total = std::log(total);
      map_row(y, count, [&](V value) { return value - largest - log_total; }, x);
    } else {
      const V inverse = 1 / total;
      map_row(y, count, [&](V power) { return power * inverse; }, y);
    }
    if (y == powers.data()) copy_tile(out, Tile::of(y), 1, count);
  }
}

// In place on x[count][width], a separate softmax in each column.
template <class T>
[[gnu::flatten]] void softmax_columns(T* x, int64_t count, int64_t width, bool logarithm) {
  using V = Vec<T>;
  for (T* column = x; column < x + width; column += V::kLanes) {
    T* const end = column + count * width;
    V largest = V::load(column);
    for (T* at = column; at < end; at += width) largest = max(largest, V::load(at));
    V total = 0, lost = 0;  // Compensated, since a column may be long.
    for (T* at = column; at < end; at += width) {
      const V shifted = V::load(at) - largest, power = exp(shifted);
      (logarithm ? shifted : power).store(at);
      const V addend = power - lost, sum = total + addend;
      lost = (sum - total) - addend;
      total = sum;
    }
    const V last = logarithm ? log(total) : 1 / total;
    for (T* at = column; at < end; at += width) {
      (logarithm ? V::load(at) - last : V::load(at) * last).store(at);
    }
  }
}

template <class T>
void softmax(const SoftmaxTask& task) {
  constexpr int kLanes = Vec<T>::kLanes;
  const int64_t outer = task.input.size(0), count = task.input.size(1), inner = task.input.size(2);
  if (inner == 1 && (count >= 4 * kLanes || outer < kLanes)) {
    return parallel_for(outer, ceil_div(kGrain, count),
                        [&](int64_t begin, int64_t end) { softmax_rows<T>(task, begin, end); });
  }
  // Lanes take neighbours in the inner dimension, or else neighbouring short rows.
  const int side = inner > 1 ? 2 : 0;
  const int64_t extent = task.input.size(side), groups = outer * inner / extent;
  const int64_t width = round_up(std::min<int64_t>(extent, count > 256 ? 32 : 64), kLanes);
  const int64_t strips = ceil_div(extent, width);
  parallel_for(groups * strips, ceil_div(kGrain, count * width), [&](int64_t begin, int64_t end) {
    const Scratch<T> block(count * width);
    for (int64_t job = begin; job < end; ++job) {
      const int64_t first = job % strips * width, cols = std::min(width, extent - first);
      const auto tile = [&](const Tensor& tensor) {
        return Tile::of(tensor, job / strips * count * inner, inner, side == 2 ? 1 : count)
            .at(0, first);
      };
      if (cols < width) fill_padded(block.data(), count * width, 0);
      copy_tile(Tile::of(block.data(), width), tile(task.input), count, cols);
      softmax_columns(block.data(), count, width, task.logarithm);
      copy_tile(tile(task.out), Tile::of(block.data(), width), count, cols);
    }
  });
}

}  // namespace

void VectorKernels::run(const SoftmaxTask& task) const {
  with_float_type(task.out.dtype(), [&]<class T> { softmax<T>(task); });
}

}  // namespace rt::cpu::RT_LEVEL
