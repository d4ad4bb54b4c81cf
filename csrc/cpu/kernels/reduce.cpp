// Reductions over any dimensions. Blocks are reduced in T and their results combined in double
// (or int64), so a long sum keeps its accuracy. The order never depends on the thread count.
#include "common/loop_nest.h"
#include "core/parallel.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_LEVEL {
namespace {

// The operands of the loop nests.
enum { kInput, kOutput };

template <class T>
using Total = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

// All that depends on the operation.
template <class T>
struct Folds {
  T identity;
  T (*row)(const T* x, int64_t count, T center);
  void (*columns)(T* totals, const T* x, int64_t stride, int64_t rows, int64_t cols,
                  const T* centers);
  void (*merge)(Total<T>* totals, const Total<T>* more, int64_t count);

  template <ReduceOp Op>
  static Folds of() {
    using Reducer = functors::Reducer<Op>;
    return {Reducer::template identity<T>(),
            [](const T* x, int64_t count, T center) { return fold_row<Op>(x, count, center); },
            [](T* totals, const T* x, int64_t stride, int64_t rows, int64_t cols,
               const T* centers) { fold_columns<Op>(totals, x, stride, rows, cols, centers); },
            [](Total<T>* totals, const Total<T>* more, int64_t count) {
              using V = Vec<Total<T>>;
              for (int64_t i = 0; i < count; i += V::kLanes) {
                Reducer::combine(V::load(totals + i), V::load(more + i)).store(totals + i);
              }
            }};
  }

  static Folds of(ReduceOp op) {
    if (op == ReduceOp::Min) return of<ReduceOp::Min>();
    if (op == ReduceOp::Max) return of<ReduceOp::Max>();
    if constexpr (std::is_floating_point_v<T> || sizeof(T) == 8) {
      if (op == ReduceOp::Sum) return of<ReduceOp::Sum>();
      if (op == ReduceOp::Product) return of<ReduceOp::Product>();
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (op == ReduceOp::AbsSum) return of<ReduceOp::AbsSum>();
      if (op == ReduceOp::AbsMax) return of<ReduceOp::AbsMax>();
      if (op == ReduceOp::SquareSum) return of<ReduceOp::SquareSum>();
    }
    fail("the reduction has no kernel for this dtype");
  }
};

// The outputs are cut into strips along the innermost kept loop, and the reduced elements into
// blocks along the innermost reduced loop. Vectors run along a block or across a strip, whichever
// is contiguous. With few strips, the blocks are also split into segments, for more parallelism.
template <class T>
class Reduction {
  static constexpr int64_t kStrip = 1024, kRowBlock = 8192, kColumnBlock = 64, kRowsAtOnce = 8;
  static constexpr int64_t kEnoughTasks = 64;
  static constexpr int kLanes = Vec<T>::kLanes;

 public:
  explicit Reduction(const ReduceTask& task) : task_(task), folds_(Folds<T>::of(task.op)) {
    for (int dim = task.input.rank() - 1; dim >= 0; --dim) {
      LoopNest& nest = task.out.shape()[dim] == 1 ? reduced_ : kept_;
      const int64_t out_stride = &nest == &kept_ ? task.out.strides()[dim] : 0;
      nest.add(task.input.shape()[dim], {task.input.strides()[dim], out_stride});
    }
    kept_.simplify(kInput);
    reduced_.simplify(kInput);
    const bool kept_is_inner = kept_[0].stride[kInput] < reduced_[0].stride[kInput];
    across_ = reduced_[0].size < 16 ? kept_[0].size > reduced_[0].size
                                    : kept_is_inner && kept_[0].size >= std::min(kLanes, 8);
    block_ = std::min(reduced_[0].size, longest_block());
    blocks_per_run_ = ceil_div(reduced_[0].size, block_);
    const int64_t strip_elements =
        std::clamp(task.input.numel() / 16, kElementGrain, 8 * kElementGrain);
    strip_ = std::min(
        kept_[0].size,
        across_ ? kStrip : std::clamp<int64_t>(strip_elements / reduced_.count(), 1, kStrip));
    strips_per_run_ = ceil_div(kept_[0].size, strip_);
  }

  void run() const {
    const int64_t strips = strips_per_run_ * kept_.count(1);
    const int64_t blocks = blocks_per_run_ * reduced_.count(1);
    const int64_t strip_work = strip_ * reduced_.count();
    const int64_t segments = std::max<int64_t>(
        1, std::min({kEnoughTasks / strips, strip_work / (2 * kElementGrain), blocks}));
    const int64_t padded = round_up(strip_, kLanes);
    const Scratch<Total<T>> partials(segments > 1 ? strips * segments * padded : 0);

    const int64_t grain = ceil_div(2 * kElementGrain * segments, strip_work);
    parallel_for(strips * segments, grain, [&](int64_t begin, int64_t end) {
      alignas(64) Total<T> local[kStrip];
      for (int64_t job = begin; job < end; ++job) {
        const Strip strip = strip_at(job / segments);
        const int64_t segment = job % segments;
        Total<T>* totals = segments > 1 ? &partials[job * padded] : local;
        reduce(totals, strip, blocks * segment / segments, blocks * (segment + 1) / segments);
        if (segments == 1) finish(totals, strip);
      }
    });
    for (int64_t index = 0; segments > 1 && index < strips; ++index) {
      const Strip strip = strip_at(index);
      Total<T>* totals = &partials[index * segments * padded];
      for (int64_t segment = 1; segment < segments; ++segment) {
        folds_.merge(totals, totals + segment * padded, strip.width);
      }
      finish(totals, strip);
    }
  }

 private:
  struct Strip {
    Tile input;  // A row per reduced element, a column per output.
    int64_t out_offset, width;
  };

  // Short blocks help a sum, but harm a product: factors near 1 round downwards on average until
  // their running product has drifted from 1. Only a row that is staged has to stay short.
  int64_t longest_block() const {
    if (task_.op != ReduceOp::Product) return across_ ? kColumnBlock : kRowBlock;
    const int64_t shared = ceil_div(reduced_[0].size, 8);  // Leaves work for several threads.
    if (across_) return std::clamp(shared, kColumnBlock, kRowBlock);
    const bool in_place =
        Tile::of(task_.input, 0, 0, reduced_[0].stride[kInput]).template has_rows_of<T>();
    return in_place ? std::clamp(2 * shared, kRowBlock, 64 * kRowBlock) : kRowBlock;
  }

  Strip strip_at(int64_t index) const {
    const LoopNest::Offsets offsets = kept_.offsets(index / strips_per_run_, 1);
    const int64_t first = index % strips_per_run_ * strip_;
    const Tile input =
        Tile::of(task_.input, offsets[kInput], reduced_[0].stride[kInput], kept_[0].stride[kInput]);
    return {input.at(0, first), offsets[kOutput] + first * kept_[0].stride[kOutput],
            std::min(strip_, kept_[0].size - first)};
  }

  Tile output_tile(const Tensor& tensor, const Strip& strip) const {
    return Tile::of(tensor, strip.out_offset, 0, kept_[0].stride[kOutput]);
  }

  void reduce(Total<T>* totals, const Strip& strip, int64_t first_block, int64_t last_block) const {
    const int64_t width = strip.width, padded = round_up(width, kLanes);
    alignas(64) T centers[kStrip], results[kStrip], staging[kRowsAtOnce * kStrip];
    alignas(64) Total<T> wide[kStrip];
    fill_padded(centers, width, 0);
    if (task_.center) copy_tile(Tile::of(centers), output_tile(*task_.center, strip), 1, width);

    for (int64_t block = first_block; block < last_block; ++block) {
      const int64_t run = block / blocks_per_run_, first = block % blocks_per_run_ * block_;
      const int64_t count = std::min(block_, reduced_[0].size - first);
      const Tile input = strip.input.moved(reduced_.offsets(run, 1)[kInput]).at(first, 0);
      fill_padded(results, width, folds_.identity);
      if (across_) {
        for (int64_t row = 0; row < count; row += kRowsAtOnce) {
          const int64_t rows = std::min(kRowsAtOnce, count - row);
          const Tile x = rows_of(input.at(row, 0), rows, width, staging);
          folds_.columns(results, x.as<T>(), x.row_stride, rows, width, centers);
        }
      } else {
        const bool in_place = input.transposed().has_rows_of<T>();
        for (int64_t i = 0; i < width; ++i) {
          const T* x = in_place ? input.as<T>() + i * input.col_stride
                                : row_of(input.at(0, i).transposed(), count, staging);
          results[i] = folds_.row(x, count, centers[i]);
        }
      }
      copy_tile(Tile::of(block == first_block ? totals : wide), Tile::of(results), 1, padded);
      if (block != first_block) folds_.merge(totals, wide, width);
    }
  }

  void finish(Total<T>* totals, const Strip& strip) const {
    if constexpr (std::is_floating_point_v<T>) {
      using V = Vec<double>;
      const bool scaled = task_.divisor != 1 || task_.square_root;
      for (int64_t i = 0; scaled && i < strip.width; i += V::kLanes) {
        const V mean = V::load(totals + i) / task_.divisor;
        (task_.square_root ? sqrt(mean) : mean).store(totals + i);
      }
    }
    copy_tile(output_tile(task_.out, strip), Tile::of(totals), 1, strip.width);
  }

  const ReduceTask& task_;
  const Folds<T> folds_;
  LoopNest kept_, reduced_;
  bool across_;
  int64_t block_, blocks_per_run_, strip_, strips_per_run_;
};

}  // namespace

void VectorKernels::run(const ReduceTask& task) const {
  with_lane_type(task.compute, [&]<class T> { Reduction<T>(task).run(); });
}

}  // namespace rt::cpu::RT_LEVEL
