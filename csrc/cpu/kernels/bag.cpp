#include "core/parallel.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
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

// For rows of a few vectors of T, whose total stays in registers.
template <class T, int Vectors>
[[gnu::flatten]] void fill_narrow_bags(const BagTask& task, int64_t begin, int64_t end) {
  using V = Vec<T>;
  constexpr int64_t kRowsAhead = 16, kBagsAtOnce = 64, kPitch = Vectors * V::kLanes;
  const int64_t width = task.out.size(1), stride = task.table.stride(0), skipped = task.skipped_row;
  const int64_t *const rows = task.rows.data(), last = std::ssize(task.rows) - 1;
  const int rest = width - (Vectors - 1) * V::kLanes;
  const T* const table = task.table.data<T>();
  const T* const factors = task.factors ? task.factors->data<T>() : nullptr;
  const BagTask::Mode mode = task.mode;
  alignas(64) T results[kBagsAtOnce * kPitch];
  for (; begin < end; begin += kBagsAtOnce) {
    const int64_t bags = std::min(kBagsAtOnce, end - begin);
    for (int64_t bag = 0; bag < bags; ++bag) {
      V totals[Vectors];
      unrolled<Vectors>([&](int v) { totals[v] = 0; });
      int64_t count = 0;
      for (int64_t i = task.bounds[begin + bag], stop = task.bounds[begin + bag + 1]; i < stop;
           ++i) {
        const T* const ahead = table + rows[std::min(i + kRowsAhead, last)] * stride;
        prefetch(ahead);
        if (Vectors > 1) prefetch(ahead + width - 1);
        if (rows[i] == skipped) continue;
        const V factor = factors ? factors[i] : 1;
        unrolled<Vectors>([&](int v) {
          const T* const at = table + rows[i] * stride + v * V::kLanes;
          const V x =
              v + 1 < Vectors || rest == V::kLanes ? V::load(at) : load_partial(at, rest, 0);
          totals[v] = mode != BagTask::Max ? fma(x, factor, totals[v])
                      : count              ? max(x, totals[v])
                                           : x;
        });
        ++count;
      }
      unrolled<Vectors>([&](int v) {
        const V result = mode == BagTask::Mean && count > 1 ? totals[v] / count : totals[v];
        result.store(results + bag * kPitch + v * V::kLanes);
      });
    }
    copy_tile(Tile::matrix(task.out).at(begin, 0), Tile::of(results, kPitch), bags, width);
  }
}

}  // namespace

void VectorKernels::run(const BagTask& task) const {
  const int64_t bags = task.out.size(0);
  const int64_t work_per_bag = (task.rows.size() / bags + 1) * task.out.size(1);
  with_float_type(task.out.dtype(), [&]<class T> {
    constexpr std::array kNarrow{fill_narrow_bags<T, 1>, fill_narrow_bags<T, 2>,
                                 fill_narrow_bags<T, 3>, fill_narrow_bags<T, 4>};
    const size_t vectors = ceil_div(task.out.size(1), Vec<T>::kLanes);
    const bool is_narrow = vectors <= kNarrow.size() && Tile::matrix(task.table).has_rows_of<T>();
    const auto fill = is_narrow ? kNarrow[vectors - 1] : fill_bags<T>;
    parallel_for(bags, ceil_div(kElementGrain, work_per_bag),
                 [&](int64_t begin, int64_t end) { fill(task, begin, end); });
  });
}

}  // namespace rt::cpu::RT_ISA
