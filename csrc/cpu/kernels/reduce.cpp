// Reductions over any dimensions. Blocks are reduced in T and their results combined in double
// (or int64), so a long sum keeps its accuracy.
#include <cfenv>

#include "cpu/kernels/fold.h"
#include "cpu/kernels/reduction_walk.h"

namespace rt::cpu::RT_ISA {
namespace {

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

  template <ReduceOp Op, bool Centered = Op == ReduceOp::SquareSum>
  static Folds of() {
    using Reducer = functors::Reducer<Op>;
    return {
        Reducer::template identity<T>(),
        [](const T* x, int64_t count, T center) {
          return fold_row<Op, Centered>(x, count, center);
        },
        [](T* totals, const T* x, int64_t stride, int64_t rows, int64_t cols, const T* centers) {
          fold_columns<Op, Centered>(totals, x, stride, rows, cols, centers);
        },
        [](Total<T>* totals, const Total<T>* more, int64_t count) {
          using V = Vec<Total<T>>;
          for (int64_t i = 0; i < count; i += V::kLanes) {
            Reducer::combine(V::load(totals + i), V::load(more + i)).store(totals + i);
          }
        }};
  }

  static Folds of(const ReduceTask& task) {
    const ReduceOp op = task.op;
    if (op == ReduceOp::Min) return of<ReduceOp::Min>();
    if (op == ReduceOp::Max) return of<ReduceOp::Max>();
    if constexpr (std::is_same_v<T, double>) {
      if (op == ReduceOp::Sum && task.center) return of<ReduceOp::Sum, true>();
    }
    if constexpr (std::is_floating_point_v<T> || sizeof(T) == 8) {
      if (op == ReduceOp::Sum && !task.center) return of<ReduceOp::Sum>();
    }
    if constexpr (std::is_same_v<T, int64_t>) {
      if (op == ReduceOp::Product) return of<ReduceOp::Product>();
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (op == ReduceOp::AbsSum) return of<ReduceOp::AbsSum>();
      if (op == ReduceOp::AbsMax) return of<ReduceOp::AbsMax>();
      if (op == ReduceOp::SquareSum) return of<ReduceOp::SquareSum>();
    }
    unsupported("the reduction has no kernel for this dtype");
  }
};

template <class T>
class Reduction {
  using Strip = ReductionWalk::Strip;
  static constexpr int64_t kStrip = ReductionWalk::kStrip;
  static constexpr int kLanes = Vec<T>::kLanes;
  static constexpr bool kIsFloat = std::is_floating_point_v<T>;

 public:
  struct Totals {
    alignas(64) Total<T> values[kStrip + 8];
  };

  explicit Reduction(const ReduceTask& task)
      : task_(task), folds_(Folds<T>::of(task)), walk_(task, kLanes) {}

  // Sums that overflowed on the way are done again, with headroom.
  void run() {
    walk_.run(*this);
    if (!overflowed_) return;
    has_headroom_ = true;
    walk_.run(*this);
  }

  void reduce(Totals& totals, const Strip& strip, int64_t first_block, int64_t last_block) {
    const int64_t columns = strip.columns, padded = round_up(columns, kLanes);
    alignas(64) T centers[kStrip], results[kStrip];
    alignas(64) Total<T> wide[kStrip];
    const bool centered = task_.center || task_.op == ReduceOp::SquareSum;
    if (centered) fill_padded(centers, columns, 0);
    if (task_.center) {
      copy_tile(Tile::of(centers, strip.width), walk_.output_tile(*task_.center, strip),
                columns / strip.width, strip.width);
    }
    const auto along = [&](int64_t column, const T* x, int64_t count) {
      if (has_headroom_) [[unlikely]] {
        results[column] = sum_with_headroom(x, 1, count);
      } else {
        results[column] = folds_.row(x, count, centered ? centers[column] : 0);
      }
    };
    const auto across = [&](const T* x, int64_t stride, int64_t rows) {
      if (!has_headroom_) return folds_.columns(results, x, stride, rows, columns, centers);
      for (int64_t i = 0; i < columns; ++i) results[i] += sum_with_headroom(x + i, stride, rows);
    };
    const auto neutral = [&](int64_t i) { return centered ? centers[i] : folds_.identity; };
    for (int64_t block = first_block; block < last_block; ++block) {
      fill_padded(results, columns, folds_.identity);
      walk_.read<T>(strip, block, along, across, neutral);
      copy_tile(Tile::of(block == first_block ? totals.values : wide), Tile::of(results), 1,
                padded);
      if (block != first_block) folds_.merge(totals.values, wide, columns);
    }
    look_for_overflow(totals, columns);
  }

  void merge(Totals& totals, const Totals& more, int64_t first, int64_t count) {
    folds_.merge(totals.values, more.values + first, count);
    look_for_overflow(totals, count);
  }

  void finish(Totals& totals, const Strip& strip) const {
    const Tile out = walk_.output_tile(task_.out, strip);
    if constexpr (kIsFloat) {
      using V = Vec<double>;
      const bool scaled = task_.divisor != 1 || task_.square_root;
      for (int64_t i = 0; scaled && i < strip.width; i += V::kLanes) {
        const V mean = V::load(totals.values + i) / task_.divisor;
        (task_.square_root ? sqrt(mean) : mean).store(totals.values + i);
      }
      if (has_headroom_) {
        // Headroom costs tiny terms their digits, so the finite sums of the first run stay.
        double first[kStrip];
        copy_tile(Tile::of(first), out, 1, strip.width);
        for (int64_t i = 0; i < strip.width; ++i) {
          totals.values[i] = std::isfinite(first[i]) ? first[i] : totals.values[i] / kHeadroom;
        }
      }
    }
    copy_tile(out, Tile::of(totals.values), 1, strip.width);
  }

 private:
  static T sum_with_headroom(const T* x, int64_t stride, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += x[i * stride] * kHeadroom;
    return total;
  }

  // The processor's flag tells an overflow from an infinite term. It may also be left from earlier.
  void look_for_overflow(const Totals& totals, int64_t count) {
    if (!kIsFloat || task_.op != ReduceOp::Sum || task_.center) return;
    if (!std::fetestexcept(FE_OVERFLOW)) return;
    std::feclearexcept(FE_OVERFLOW);
    const auto is_finite = [](double total) { return std::isfinite(total); };
    if (!std::all_of(totals.values, totals.values + count, is_finite)) overflowed_ = true;
  }

  const ReduceTask& task_;
  const Folds<T> folds_;
  const ReductionWalk walk_;
  std::atomic<bool> overflowed_ = false;
  bool has_headroom_ = false;
};

}  // namespace

void VectorKernels::run(const ReduceTask& task) const {
  if (task.op == ReduceOp::Product && is_float(task.compute)) return multiply_out(task);
  with_lane_type(task.compute, [&]<class T> { Reduction<T>(task).run(); });
}

}  // namespace rt::cpu::RT_ISA
