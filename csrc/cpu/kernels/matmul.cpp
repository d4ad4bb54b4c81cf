// Chooses, from shapes and strides, which operand is read in place and which engine runs.
#include "common/loop_nest.h"
#include "core/parallel.h"
#include "cpu/fusion/epilogue.h"
#include "cpu/gemm/few_vectors.h"
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/small_matrices.h"

#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

template <class T>
struct Problem {
  enum { kOut, kA, kB };

  Problem(const Tensor& out_tensor, const Tensor& a_tensor, const Tensor& b_tensor, Addend<T> bias)
      : out(Tile::matrix(out_tensor)),
        a(Tile::matrix(a_tensor)),
        b(Tile::matrix(b_tensor)),
        bias(bias),
        shape{1, out_tensor.size(-2), out_tensor.size(-1), a_tensor.size(-1)} {
    if (shape.depth == 1) a.col_stride = b.row_stride = 1;
    const auto batch_stride = [](const Tensor& tensor, int dim) {
      return -dim <= tensor.rank() && tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
    };
    for (int dim = -3; dim >= -out_tensor.rank(); --dim) {
      const LoopNest::Offsets stride{batch_stride(out_tensor, dim), batch_stride(a_tensor, dim),
                                     batch_stride(b_tensor, dim)};
      const int64_t size = out_tensor.size(dim);
      if (size == 1 || absorb_into_rows(size, stride[kOut], stride[kA], stride[kB])) continue;
      transpose();
      const bool absorbed = absorb_into_rows(size, stride[kOut], stride[kB], stride[kA]);
      transpose();
      if (!absorbed) batches.add(size, stride);
    }
    shape.batches = batches.count();
  }

  // Matrices that share B and follow one another in memory are one taller matrix.
  bool absorb_into_rows(int64_t size, int64_t out_stride, int64_t a_stride, int64_t b_stride) {
    if (b_stride != 0 || (bias.data && bias.one_per_row)) return false;
    if (shape.rows == 1 && (a.col_stride == 1 || a_stride == 1)) {
      a.row_stride = a_stride;
      out.row_stride = out_stride;
    }
    if (a_stride != shape.rows * a.row_stride || out_stride != shape.rows * out.row_stride)
      return false;
    shape.rows *= size;
    return true;
  }

  // The transpose of the output is B's transpose times A's.
  void transpose() {
    out = out.transposed();
    a = std::exchange(b, a.transposed()).transposed();
    std::swap(shape.rows, shape.cols);
    bias = {bias.data, bias.one_per_row ? 0 : 1, !bias.one_per_row};
    swapped = !swapped;
  }

  struct Batch {
    Tile out, a, b;
  };
  Batch batch(int64_t index) const {
    const LoopNest::Offsets at = batches.offsets(index);
    return {out.moved(at[kOut]), a.moved(at[swapped ? kB : kA]), b.moved(at[swapped ? kA : kB])};
  }

  void finish(int64_t first_row, int64_t rows, int64_t first_col, int64_t cols) const {
    if (!fused) return;
    finish_block(fused->epilogue, fused->out, 0,
                 swapped ? OutputBlock{first_col, cols, first_row, rows}
                         : OutputBlock{first_row, rows, first_col, cols});
  }

  Tile out, a, b;
  Addend<T> bias;
  MatmulShape shape;
  LoopNest batches;
  bool swapped = false;
  const FusedMatmulTask* fused = nullptr;
};

template <class T>
class MatrixGemm final : public Gemm<T> {
 public:
  explicit MatrixGemm(const Problem<T>& problem) : Gemm<T>(problem.shape), problem_(problem) {}

  typename Gemm<T>::Matrices matrices(int64_t batch) const override {
    const auto tiles = problem_.batch(batch);
    return {tiles.a, tiles.out, problem_.bias, tiles.b};
  }
  void pack(T* panels, int64_t batch, int64_t first_k, int64_t depth, int64_t first_col,
            int64_t cols) const override {
    pack_panels(panels, problem_.batch(batch).b.at(first_k, first_col), depth, cols);
  }
  void finish(int64_t, int64_t first_row, int64_t rows, int64_t first_col,
              int64_t cols) const override {
    problem_.finish(first_row, rows, first_col, cols);
  }

 private:
  const Problem<T>& problem_;
};

template <class T>
void multiply_by_few_columns(const Problem<T>& problem) {
  const auto [batches, rows, cols, depth] = problem.shape;
  const int workers = worker_count(batches * rows * depth, kMatmulGrain / 4);
  // Contiguous rows are dealt out in small tasks. Contiguous columns want long, unbroken runs.
  const bool by_rows = problem.a.col_stride == 1;
  const int64_t share = ceil_div(rows, ceil_div(workers, batches));
  const int64_t most_rows = by_rows ? std::min<int64_t>(32768 / depth, 1024) : 4096 / cols;
  const int64_t task_rows =
      even_piece(rows, std::min(most_rows, round_up(share, 48)), by_rows ? 12 : 16);
  const int64_t tasks_per_batch = ceil_div(rows, task_rows);

  parallel_tasks(batches * tasks_per_batch, workers, [&](auto next) {
    const Scratch<T> staging(problem.shape.cols * problem.shape.depth),
        sums(problem.shape.cols * task_rows);
    const MatmulShape& shape = problem.shape;
    int64_t current = -1;
    typename Problem<T>::Batch tiles{};
    while (const auto task = next()) {
      if (const int64_t batch = *task / tasks_per_batch; batch != current) {
        tiles = problem.batch(current = batch);
        tiles.b = rows_of(tiles.b.transposed(), shape.cols, shape.depth, staging.data());
      }
      const int64_t first = *task % tasks_per_batch * task_rows;
      const int64_t count = std::min(task_rows, shape.rows - first);
      multiply_few_vectors<T>({tiles.a.at(first, 0), count, shape.depth, tiles.b.template as<T>(),
                               tiles.b.row_stride, int(shape.cols), sums.data(), task_rows});
      for (int64_t col = 0; problem.bias.data && col < shape.cols; ++col) {
        const Addend<T> bias = problem.bias.at(first, col);
        for (int64_t i = 0; i < count; ++i)
          sums[col * task_rows + i] += bias.data[i * bias.row_stride];
      }
      copy_tile(tiles.out.at(first, 0).transposed(), Tile::of(sums.data(), task_rows), shape.cols,
                count);
      problem.finish(first, count, 0, shape.cols);
    }
  });
}

// Takes a batch of small matrices, or the rows of a tall matrix by a tiny one, and tells if it did.
template <class T>
bool multiply_if_small(Problem<T>& problem) {
  using Small = SmallMatmuls<T>;
  using P = Problem<T>;
  const int64_t batches = problem.shape.batches, cols = problem.shape.cols,
                depth = problem.shape.depth;
  int64_t rows = problem.shape.rows;
  if (problem.fused || batches * rows < Small::kAtOnce) return false;
  LoopNest& nest = problem.batches;
  for (int level = 1; level < nest.depth(); ++level) {
    if (nest[0].size < Small::kAtOnce && nest[level].size > nest[0].size) nest.swap(0, level);
  }
  int64_t length = nest[0].size;
  LoopNest::Offsets step = nest[0].stride;
  if (problem.swapped) std::swap(step[P::kA], step[P::kB]);
  const bool by_rows = rows >= Small::kAtOnce && cols <= kFewVectors && depth <= 8 &&
                       problem.a.col_stride == 1 &&
                       !(problem.bias.data && problem.bias.one_per_row);
  if (by_rows) {
    length = std::exchange(rows, 1);
    step = {problem.out.row_stride, problem.a.row_stride, 0};
  }
  const int64_t elements = rows * depth + depth * cols + rows * cols;
  if (length < Small::kAtOnce / 2 || elements > Small::kMostElements) return false;

  const int64_t runs = by_rows ? batches : batches / length;
  const int64_t pieces = ceil_div(length, Small::kAtOnce);
  const int64_t grain = ceil_div(kElementGrain, elements * Small::kAtOnce);
  parallel_for(runs * pieces, grain, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin / pieces; run * pieces < end; ++run) {
      const auto [out, a, b] = problem.batch(by_rows ? run : run * length);
      multiply_small_matrices<T>({{out, step[P::kOut]},
                                  {a, step[P::kA]},
                                  {b, step[P::kB]},
                                  problem.bias,
                                  rows,
                                  cols,
                                  depth},
                                 std::max<int64_t>(begin - run * pieces, 0) * Small::kAtOnce,
                                 std::min((end - run * pieces) * Small::kAtOnce, length));
    }
  });
  return true;
}

template <class T>
void multiply(Problem<T>& problem) {
  const MatmulShape& shape = problem.shape;
  if (multiply_if_small(problem)) return;
  if (std::min(shape.rows, shape.cols) <= kFewVectors) {
    if (shape.cols > shape.rows) problem.transpose();
    if (shape.rows == 1 && problem.a.col_stride != 1) problem.a.row_stride = 1;
    return multiply_by_few_columns(problem);
  }
  leave_to_bfloat16_hardware(problem.out.dtype, shape);
  // An operand can be read in place if it is contiguous along the depth. If both are, the choice is
  // between transposing B, and transposing A and the output, which is cheaper for few rows. A half
  // type is widened more quickly in place.
  const bool a_in_place = problem.a.col_stride == 1, b_in_place = problem.b.row_stride == 1;
  constexpr int64_t kManyRows = 160;
  const bool packs_b_well = shape.cols <= shape.rows ||
                            (shape.rows >= kManyRows && problem.out.template has_rows_of<T>());
  if (b_in_place && !(a_in_place && packs_b_well)) problem.transpose();
  MatrixGemm<T>(problem).run();
}

// A small output of great depth, such as a dot product, is summed from slices of that depth: for
// accuracy, and to give every thread work.
template <class T>
void multiply_in_slices(const MatmulTask& task, Addend<T> bias, int64_t slice) {
  const int64_t outputs = task.out.numel(), depth = task.a.size(-1);
  const int64_t slices = ceil_div(depth, slice);
  const Tensor partial = Tensor::empty(task.out.device(), {slices, outputs}, dtype_of<T>);
  parallel_for(slices, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t length = std::min(slice, depth - i * slice);
      Problem<T> problem(partial.select(0, i).view(task.out.shape()),
                         task.a.narrow(-1, i * slice, length), task.b.narrow(-2, i * slice, length),
                         i == 0 ? bias : Addend<T>{});
      multiply(problem);
    }
  });
  const Tensor total = Tensor::empty(task.out.device(), {1, outputs}, dtype_of<T>);
  launch(ReduceTask{ReduceOp::Sum, dtype_of<T>, total, partial});
  launch(CopyTask{task.out, total.view(task.out.shape())});
}

bool has_a_contiguous_side(const Tensor& matrix) {
  const auto contiguous = [&](int dim) { return matrix.stride(dim) == 1 || matrix.size(dim) == 1; };
  return contiguous(-1) || contiguous(-2);
}

// `fused` is null, or what remains of an epilogue once the task has added its bias.
void run_matmul(const MatmulTask& task, const FusedMatmulTask* fused) {
  if (!has_a_contiguous_side(task.a)) {
    return run_matmul({task.out, contiguous_copy(task.a), task.b, task.bias}, fused);
  }
  if (!has_a_contiguous_side(task.b)) {
    return run_matmul({task.out, task.a, contiguous_copy(task.b), task.bias}, fused);
  }
  with_float_type(task.out.dtype(), [&]<class T> {
    constexpr int64_t kSlice = 8192, kSmallOutput = 4096;
    const BiasArray<T> values(task.bias);
    const bool per_row = task.bias && task.bias->rank() == 2;
    const Addend<T> bias{values.data(), per_row, per_row};
    Problem<T> problem(task.out, task.a, task.b, bias);
    problem.fused = fused;
    if (task.a.size(-1) <= 2 * kSlice || task.out.numel() > kSmallOutput) return multiply(problem);
    // A dot product has as many sums as lanes, so its slices can be longer.
    const bool long_dot = task.out.numel() == 1 && task.a.size(-1) >= 64 * kSlice;
    multiply_in_slices(task, bias, long_dot ? 4 * kSlice : kSlice);
    problem.finish(0, problem.shape.rows, 0, problem.shape.cols);
  });
}

}  // namespace

void VectorKernels::run(const MatmulTask& task) const { run_matmul(task, nullptr); }

void VectorKernels::run(const FusedMatmulTask& task) const {
  FusedMatmulTask rest = task;
  const Tensor* bias = take_bias(rest.epilogue);
  run_matmul({task.out, task.a, task.b, bias}, has_work(rest.epilogue) ? &rest : nullptr);
}

}  // namespace rt::cpu::RT_ISA
