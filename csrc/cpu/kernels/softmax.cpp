#include "core/parallel.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/row_pieces.h"
#include "cpu/math/math.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int64_t kGrain = kElementGrain / 4, kLongRow = 4096;

// The largest of some elements, and the sum of exp(element - largest).
struct Powers {
  double largest = -INFINITY, total = 0;

  void merge(const Powers& other) {
    if (other.largest == -INFINITY) return;
    const double most = std::max(other.largest, largest);
    total = total * std::exp(largest - most) + other.total * std::exp(other.largest - most);
    largest = most;
  }
};

// Leaves the powers in `y`.
template <class T>
inline Powers exponentiate(T* y, const T* x, int64_t count) {
  const T largest = fold_row<ReduceOp::Max>(x, count);
  // Filtered logits are nearly all minus infinity.
  if (count >= kLongRow && x[0] == -INFINITY) {
    const auto power = [&](Vec<T> value) {
      const Vec<T> shifted = value - largest;
      return any(shifted != -INFINITY) ? exp(shifted) : Vec<T>(0);
    };
    map_row(y, count, power, x);
  } else {
    map_row(y, count, [&](Vec<T> value) { return exp(value - largest); }, x);
  }
  return {largest, sum_long_row<ReduceOp::Sum>(y, count)};
}

template <class T>
void softmax_rows(const SoftmaxTask& task) {
  using V = Vec<T>;
  const RowPieces<T> pieces(task.input, kGrain);
  std::vector<Powers> rows;
  if (!pieces.are_whole_rows()) {
    rows = pieces.summarize(
        [](const T* x, int64_t count) { return exponentiate(Scratch<T>(count).data(), x, count); });
  }
  pieces.map(task.out, [&](T* y, const T* x, const RowPiece& piece) {
    const Powers powers = rows.empty() ? exponentiate(y, x, piece.count) : rows[piece.row];
    const V largest = powers.largest;
    if (task.logarithm) {
      const V log_total = std::log(T(powers.total));
      return map_row(y, piece.count, [&](V value) { return value - largest - log_total; }, x);
    }
    if (!rows.empty()) map_row(y, piece.count, [&](V value) { return exp(value - largest); }, x);
    const V inverse = 1 / T(powers.total);
    map_row(y, piece.count, [&](V power) { return power * inverse; }, y);
  });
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
  if (inner == 1 && (count >= 4 * kLanes || outer < kLanes)) return softmax_rows<T>(task);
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

}  // namespace rt::cpu::RT_ISA
