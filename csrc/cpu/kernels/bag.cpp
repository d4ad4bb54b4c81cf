#include "core/parallel.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_LEVEL {
namespace {

// A table is larger than the caches, and is read at random.
void prefetch_row(const Tile& row, int64_t width) {
  const int64_t bytes = std::min<int64_t>(width * size_of(row.dtype), 512);
  for (int64_t at = 0; at < bytes; at += 64) prefetch(row.data + at);
}

template <class T>
[[gnu::flatten]] void fill_bags(const BagTask& task, int64_t begin, int64_t end) {
  using V = Vec<T>;
  constexpr int64_t kRowsAhead = 8;
  const int64_t width = task.out.size(1);
  const Tile table = Tile::matrix(task.table), out = Tile::matrix(task.out);
  const T* const factors = task.factors ? task.factors->data<T>() : nullptr;
  const Scratch<T> staging(width), result(width + V::kLanes);
  T* const total = result.data();
  for (int64_t bag = begin; bag < end; ++bag) {
    fill_padded(total, width, 0);
    int64_t count = 0;
    for (int64_t i = task.bounds[bag]; i < task.bounds[bag + 1]; ++i) {
      if (i + kRowsAhead < std::ssize(task.rows))
        prefetch_row(table.at(task.rows[i + kRowsAhead], 0), width);
      if (task.rows[i] == task.skipped_row) continue;
      const T* row = row_of(table.at(task.rows[i], 0), width, staging.data());
      if (task.mode == BagTask::Max) {
        map_row(total, width, [&](V x, V most) { return count ? max(x, most) : x; }, row, total);
      } else {
        const V factor = factors ? factors[i] : 1;
        map_row(total, width, [&](V x, V sum) { return fma(x, factor, sum); }, row, total);
      }
      ++count;
    }
    if (task.mode == BagTask::Mean && count > 1)
      map_row(total, width, [&](V sum) { return sum / count; }, total);
    copy_tile(out.at(bag, 0), Tile::of(total), 1, width);
  }
}

}  // namespace

void VectorKernels::run(const BagTask& task) const {
  const int64_t bags = task.out.size(0);
  const int64_t work_per_bag = (task.rows.size() / bags + 1) * task.out.size(1);
  with_float_type(task.out.dtype(), [&]<class T> {
    parallel_for(bags, ceil_div(kElementGrain, work_per_bag),
                 [&](int64_t begin, int64_t end) { fill_bags<T>(task, begin, end); });
  });
}

}  // namespace rt::cpu::RT_LEVEL
