#include <algorithm>
#include <vector>

#include "core/parallel.h"
#include "cpu/kernels/tile.h"
#include "cpu/selection/introsort.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int64_t kGrain = kElementGrain / 4;

// One thread makes the first splits, so more than a few have little to gain.
void sort_together(Introsort& row, int32_t length, int workers, const SortedRow& out) {
  const auto are_many_ties = [&](Range part) {
    return part.size() > length / 4 && row.is_all_ties(part);
  };
  std::vector<Range> parts{Range::whole(length)};
  while (parts[0].depth > 0 && parts[0].size() > length / workers * 6 / 5) {
    const auto [low, high] = row.split(parts[0]);
    parts[0] = low;
    parts.push_back(high);
    // Filtered logits are nearly all ties, which take less time to place than to hand over.
    if (are_many_ties(low) || are_many_ties(high)) {
      for (const Range part : parts) row.sort(part, out);
      return;
    }
    std::ranges::sort(parts, std::greater(), &Range::size);
  }
  std::atomic<size_t> next = 0;
  run_workers(workers, [&](int) {
    for (size_t i; (i = next++) < parts.size();) Introsort(row, parts[i]).sort(parts[i], out);
  });
}

void sort_row(const SortTask& task, int64_t row) {
  constexpr int kMostWorkers = 4;
  const int32_t length = task.input.size(1);
  const Tile input = Tile::matrix(task.input).at(row, 0),
             values = Tile::matrix(task.out).at(row, 0);
  const bool in_place = values.has_rows_of<float>();
  const Scratch<float> staging(in_place && input.has_rows_of<float>() ? 0 : 2 * int64_t{length});
  const SortedRow out{in_place ? values.as<float>() : staging.data() + length,
                      task.indices.data<int64_t>() + row * task.indices.stride(0),
                      row_of(input, length, staging.data()), task.descending ? -1 : 1};
  Introsort sorter(out.input, length, out.sign);
  if (const int workers = worker_count(length, 2 * kGrain); workers > 1) {
    sort_together(sorter, length, std::min(workers, kMostWorkers), out);
  } else {
    sorter.sort(Range::whole(length), out);
  }
  if (!in_place) copy_tile(values, Tile::of(out.values), 1, length);
}

}  // namespace

void VectorKernels::run(const SortTask& task) const {
  parallel_for(task.input.size(0), ceil_div(kGrain, task.input.size(1)),
               [&](int64_t begin, int64_t end) {
                 for (int64_t row = begin; row < end; ++row) sort_row(task, row);
               });
}

}  // namespace rt::cpu::RT_ISA
