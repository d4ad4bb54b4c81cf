// Cuts a program's broadcast, strided tensors into tiles for the interpreter.
#include "common/fused_tasks.h"
#include "core/parallel.h"
#include "cpu/fusion/interpreter.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int kMaxTensors = Program::kMaxInputs + Program::kMaxOutputs;

// As LoopNest, for many more tensors. Loop 0 runs along a tile's rows and loop 1 down them.
class Loops {
 public:
  explicit Loops(const RowProgramTask& task) {
    for (const Tensor& input : task.inputs) tensors_[count_++] = &input;
    for (const Tensor& output : task.outputs) tensors_[count_++] = &output;
    const int rank = task.shape.size(), first_output = task.inputs.size();
    // Rows stay whole, and in their place, if a step spans them or an output has one value each.
    const auto narrow = [&](const Tensor& output) { return output.numel() < task.shape.product(); };
    whole_rows = task.program.spans_rows || std::ranges::any_of(task.outputs, narrow);

    for (int back = 1; back <= rank; ++back) {
      if (task.shape[rank - back] == 1 && !(whole_rows && back == 1)) continue;
      Loop& loop = loops_[depth_];
      loop.size = task.shape[rank - back];
      for (int i = 0; i < count_; ++i) {
        const int dim = tensors_[i]->rank() - back;
        loop.stride[i] =
            dim >= 0 && tensors_[i]->shape()[dim] > 1 ? tensors_[i]->strides()[dim] : 0;
      }
      // In the order of the first output's memory.
      for (int at = depth_++; at > whole_rows; --at) {
        if (loops_[at - 1].stride[first_output] <= loops_[at].stride[first_output]) break;
        std::swap(loops_[at - 1], loops_[at]);
      }
    }
    join();
    for (; depth_ < 2; ++depth_) loops_[depth_] = {1, {}};
  }

  int64_t size(int level) const { return loops_[level].size; }
  int64_t planes() const {
    int64_t total = 1;
    for (int level = 2; level < depth_; ++level) total *= size(level);
    return total;
  }

  bool has_transposed() const {
    for (int i = 0; i < count_; ++i) {
      if (loops_[0].stride[i] > 1 && loops_[1].stride[i] == 1) return true;
    }
    return false;
  }

  void locate(Tile* tiles, int64_t plane, int64_t row, int64_t col) const {
    for (int i = 0; i < count_; ++i) {
      tiles[i] = Tile::of(*tensors_[i], 0, loops_[1].stride[i], loops_[0].stride[i]).at(row, col);
    }
    for (int level = 2; plane > 0; plane /= size(level++)) {
      const int64_t step = plane % size(level);
      for (int i = 0; i < count_; ++i) tiles[i] = tiles[i].moved(step * loops_[level].stride[i]);
    }
  }

  bool whole_rows;

 private:
  struct Loop {
    int64_t size, stride[kMaxTensors];
  };

  void join() {
    int last = whole_rows;
    for (int level = last + 1; level < depth_; ++level) {
      Loop& inner = loops_[last];
      bool runs_on = true;
      for (int i = 0; i < count_; ++i) {
        runs_on &= loops_[level].stride[i] == inner.stride[i] * inner.size;
      }
      if (runs_on) {
        inner.size *= size(level);
      } else {
        loops_[++last] = loops_[level];
      }
    }
    depth_ = std::min(depth_, last + 1);
  }

  const Tensor* tensors_[kMaxTensors];
  Loop loops_[kMaxRank];
  int count_ = 0, depth_ = 0;
};

template <class T>
void run_tiles(const RowProgramTask& task) {
  constexpr int kLanes = Vec<T>::kLanes;
  const Loops loops(task);
  const int64_t best = Interpreter<T>::best_tile(task.program);
  const int64_t rows = loops.size(1), cols = loops.size(0);
  // Square tiles let a transposed tensor be moved in whole vectors.
  const int64_t most_cols = loops.has_transposed() ? 32 : best;
  const int64_t tile_cols = loops.whole_rows ? cols : std::min(cols, most_cols);
  const int64_t width = round_up(tile_cols, kLanes);
  const int64_t tile_rows = std::clamp<int64_t>(best / width, 1, rows);
  const int64_t across = ceil_div(cols, tile_cols), down = ceil_div(rows, tile_rows);
  const int64_t tile_work = tile_rows * width * task.program.steps.size();

  parallel_for(loops.planes() * down * across, ceil_div(kElementGrain, tile_work),
               [&](int64_t begin, int64_t end) {
                 Interpreter<T> interpreter(task.program, tile_rows * width);
                 Tile tiles[kMaxTensors];
                 for (int64_t tile = begin; tile < end; ++tile) {
                   const int64_t col = tile % across * tile_cols;
                   const int64_t row = tile / across % down * tile_rows;
                   loops.locate(tiles, tile / across / down, row, col);
                   interpreter.run(tiles, std::min(tile_rows, rows - row),
                                   std::min(tile_cols, cols - col));
                 }
               });
}

// To the interpreter, a row that repeats one element has only that element.
bool repeats_along_rows(const Tensor& input) {
  return input.rank() > 0 && input.size(-1) > 1 && input.stride(-1) == 0;
}

}  // namespace

void VectorKernels::run(const RowProgramTask& task) const {
  if (task.program.spans_rows && std::ranges::any_of(task.inputs, repeats_along_rows)) {
    std::vector<Tensor> inputs;
    for (const Tensor& input : task.inputs) {
      inputs.push_back(repeats_along_rows(input) ? contiguous_copy(input) : input);
    }
    return run(
        RowProgramTask{task.out, task.outputs, inputs, task.program, task.shape, task.compute});
  }
  with_float_type(task.compute, [&]<class T> { run_tiles<T>(task); });
}

}  // namespace rt::cpu::RT_ISA
