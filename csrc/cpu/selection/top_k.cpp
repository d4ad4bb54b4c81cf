#include "core/parallel.h"
#include "cpu/kernels/tile.h"
#include "cpu/selection/leaders.h"

namespace rt::cpu::RT_ISA {
namespace {

void offer_row(Leaders& leaders, const float* x, int32_t length, int32_t sign) {
  constexpr int kLanes = Keys::kLanes;
  int32_t i = 0;
  for (Keys bar = leaders.bar(); i <= length - kLanes; i += kLanes) {
    uint32_t lanes = bits_of_less(keys_of(Vec<float>::load(x + i), sign), bar);
    if (!lanes) [[likely]] {
      continue;
    }
    for (; lanes; lanes &= lanes - 1) {
      const int32_t at = i + std::countr_zero(lanes);
      leaders.offer({key_of(x[at], sign), at});
    }
    bar = leaders.bar();
  }
  for (; i < length; ++i) leaders.offer({key_of(x[i], sign), i});
}

void select_in_row(const TopKTask& task, int64_t row) {
  const int32_t length = task.input.size(1), count = task.out.size(1), sign = task.largest ? -1 : 1;
  const Tile input = Tile::matrix(task.input).at(row, 0);
  const Scratch<float> staging(input.has_rows_of<float>() ? 0 : length);
  const float* const x = row_of(input, length, staging.data());
  const auto store = [&](const Entry* entries) {
    int64_t* const indices = task.indices.data<int64_t>() + row * task.indices.stride(0);
    const Scratch<float> values(count);
    for (int32_t i = 0; i < count; ++i) values[i] = x[indices[i] = entries[i].index];
    copy_tile(Tile::matrix(task.out).at(row, 0), Tile::of(values.data()), 1, count);
  };
  if (Leaders::are_few(count, length)) {
    Leaders leaders(count);
    offer_row(leaders, x, length, sign);
    return store(leaders.finish().data());
  }
  const Scratch<Entry> entries(length);
  Entry *const first = entries.data(), *const last_kept = first + count - 1;
  for (int32_t i = 0; i < length; ++i) first[i] = {key_of(x[i], sign), i};
  std::nth_element(first, last_kept, first + length);
  if (task.sorted) std::sort(first, last_kept);
  store(first);
}

}  // namespace

void VectorKernels::run(const TopKTask& task) const {
  const int64_t grain = ceil_div(kElementGrain / 4, task.input.size(1));
  parallel_for(task.input.size(0), grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) select_in_row(task, row);
  });
}

}  // namespace rt::cpu::RT_ISA
