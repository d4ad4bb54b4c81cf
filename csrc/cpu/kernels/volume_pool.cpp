// The slices of a window are combined first, whole, and the result is pooled as images.
#include "common/image_tasks.h"
#include "core/parallel.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// `out` holds [stacks, windows, length] of T, and the input [stacks, depth, length].
template <ReduceOp Op, class T>
void pool_slices(const VolumePoolTask& task, const Tensor& out, int64_t stacks) {
  constexpr int64_t kPiece = 2048;
  const std::vector<PoolWindow>& windows = task.windows[0];
  const int64_t depth = task.input.size(2), length = task.input.numel() / stacks / depth;
  const int64_t count = std::ssize(windows), pieces = ceil_div(length, kPiece);
  const int64_t jobs = stacks * count * pieces;
  const int64_t grain = ceil_div(kElementGrain * jobs, task.input.numel());
  parallel_for(jobs, grain, [&](int64_t begin, int64_t end) {
    const Scratch<T> totals(kPiece), staging(kPiece);
    for (int64_t job = begin; job < end; ++job) {
      const int64_t slice = job / pieces, first = job % pieces * kPiece;
      const int64_t cols = std::min(kPiece, length - first);
      const PoolWindow& window = windows[slice % count];
      const int64_t offset = (slice / count * depth + window.first) * length + first;
      const Tile slices = Tile::of(task.input, offset, length * task.dilation[0], 1);
      fill_padded(totals.data(), cols, functors::Reducer<Op>::template identity<T>());
      const int64_t at_once = slices.has_rows_of<T>() ? window.count : 1;
      for (int64_t z = 0; z < window.count; z += at_once) {
        fold_columns<Op>(totals.data(), row_of(slices.at(z, 0), cols, staging.data()),
                         slices.row_stride, at_once, cols);
      }
      const auto divided = [divisor = Vec<T>(window.divisor)](Vec<T> total) {
        return Op == ReduceOp::Sum ? total / divisor : total;
      };
      map_row(out.data<T>() + slice * length + first, cols, divided, totals.data());
    }
  });
}

}  // namespace

void VectorKernels::run(const VolumePoolTask& task) const {
  const bool planar = task.input.is_contiguous() && task.out.is_contiguous();
  const auto as_images = [&](const Tensor& memory, const Dims& volumes) {
    const Dims shape{volumes[0] * task.out.size(2), volumes[1], volumes[3], volumes[4]};
    return memory.as_strided(
        shape, planar ? contiguous_strides(shape) : dense_strides(shape, {1, 3, 2, 0}));
  };
  Dims shape = task.input.shape();
  shape[2] = task.out.size(2);
  const Tensor thinned = Tensor::empty(task.out.device(), shape, widened(task.out.dtype()));
  const int64_t stacks = shape[0] * (planar ? shape[1] : 1);
  with_float_type(task.out.dtype(), [&]<class T> {
    task.op == ReduceOp::Max ? pool_slices<ReduceOp::Max, T>(task, thinned, stacks)
                             : pool_slices<ReduceOp::Sum, T>(task, thinned, stacks);
  });
  run(PoolTask{task.op,
               as_images(task.out, task.out.shape()),
               as_images(thinned, shape),
               {task.windows[1], task.windows[2]},
               {task.dilation[1], task.dilation[2]}});
}

}  // namespace rt::cpu::RT_ISA
