#include "cpu/kernels/strips.h"
#include "cpu/kernels/tile.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int64_t kBlock = 512;

// The value sought is NaN whenever the input holds one, so any NaN is a match.
template <class T>
int64_t locate_in_row(const Tile& row, int64_t count, T value) {
  constexpr int kLanes = Vec<T>::kLanes;
  alignas(64) T staging[kBlock];
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t length = std::min(kBlock, count - first);
    const T* x = row_of(row.at(0, first), length, staging);
    int64_t i = 0;
    for (; i + kLanes <= length; i += kLanes) {
      const Vec<T> lanes = Vec<T>::load(x + i);
      if (any((lanes == value) | is_nan(lanes))) break;
    }
    for (; i < length; ++i) {
      if (x[i] == value || x[i] != x[i]) return first + i;
    }
  }
  return 0;
}

// Goes up from the last row, so that the first match is the one that stays.
template <class T>
void locate_in_columns(const Tile& out, const Tile& input, int64_t rows, int64_t cols,
                       const T* values) {
  using V = Vec<T>;
  using Indices = typename V::Integers;
  alignas(64) T staging[4 * kBlock];
  alignas(64) IntegerOf<T> found[kBlock] = {};
  const int64_t at_once = std::size(staging) / cols;
  for (int64_t end = rows; end > 0; end -= at_once) {
    const int64_t first = std::max<int64_t>(end - at_once, 0);
    const Tile x = rows_of(input.at(first, 0), end - first, cols, staging);
    for (int64_t i = 0; i < cols; i += V::kLanes) {
      const V value = V::load(values + i);
      Indices best = Indices::load(found + i), place = end - 1;
      for (int64_t row = end - first - 1; row >= 0; --row, place = place - 1) {
        const T* const at = x.as<T>() + row * x.row_stride + i;
        const V lanes = i + V::kLanes <= cols ? V::load(at) : load_partial(at, cols - i, 0);
        best = select((lanes == value) | is_nan(lanes), place, best);
      }
      best.store(found + i);
    }
  }
  copy_tile(out, Tile::of(found), 1, cols);
}

template <class T>
void locate(const LocateTask& task) {
  const Tensor& input = task.input;
  const int64_t count = input.size(1), inner = input.size(2);
  // Outputs lie side by side along the inner dimension, or along the outer one if that is all.
  const int side = inner > 1 ? 2 : 0;
  const int64_t width = input.size(side), groups = task.out.numel() / width;
  const bool across =
      width >= 8 && count <= INT32_MAX && (count < 16 || input.stride(side) < input.stride(1));
  const int64_t strip = across ? strip_width(groups, count, width, kBlock)
                               : std::clamp<int64_t>(kElementGrain / count, 1, kBlock);
  const int64_t strips = ceil_div(width, strip);
  const int64_t grain = ceil_div(kElementGrain, std::min(strip, width) * count);

  parallel_for(groups * strips, grain, [&](int64_t begin, int64_t end) {
    alignas(64) T values[kBlock] = {};
    for (int64_t job = begin; job < end; ++job) {
      const int64_t group = job / strips, first = job % strips * strip;
      const int64_t cols = std::min(strip, width - first), offset = group * width + first;
      const Tile x = Tile::of(input, group * input.stride(0), input.stride(1), input.stride(side))
                         .at(0, first);
      const Tile out = Tile::of(task.out, offset, 0, 1);
      copy_tile(Tile::of(values), Tile::of(task.values, offset, 0, 1), 1, cols);
      if (across) {
        locate_in_columns(out, x, count, cols, values);
        continue;
      }
      for (int64_t i = 0; i < cols; ++i) {
        out.as<int64_t>()[i] = locate_in_row(x.at(0, i).transposed(), count, values[i]);
      }
    }
  });
}

}  // namespace

void VectorKernels::run(const LocateTask& task) const {
  with_lane_type(task.input.dtype(), [&]<class T> {
    locate<std::conditional_t<sizeof(T) == 1, int32_t, T>>(task);  // A byte holds no index.
  });
}

}  // namespace rt::cpu::RT_ISA
