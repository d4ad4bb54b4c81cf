// Cuts a program's broadcast, strided tensors into tiles for the interpreter.
#include "common/row_loops.h"
#include "core/parallel.h"
#include "cpu/fusion/interpreter.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

bool has_transposed(const RowLoops& loops) {
  for (int i = 0; i < std::ssize(loops.tensors()); ++i) {
    if (loops.stride(0, i) > 1 && loops.stride(1, i) == 1) return true;
  }
  return false;
}

// Loop 0 runs along a tile's rows and loop 1 down them. The others count planes.
void locate(const RowLoops& loops, Tile* tiles, int64_t plane, int64_t row, int64_t col) {
  const int count = loops.tensors().size();
  for (int i = 0; i < count; ++i) {
    tiles[i] =
        Tile::of(*loops.tensors()[i], 0, loops.stride(1, i), loops.stride(0, i)).at(row, col);
  }
  for (int level = 2; plane > 0; plane /= loops.size(level++)) {
    const int64_t step = plane % loops.size(level);
    for (int i = 0; i < count; ++i) tiles[i] = tiles[i].moved(step * loops.stride(level, i));
  }
}

template <class T>
void run_tiles(const RowProgramTask& task) {
  constexpr int kLanes = Vec<T>::kLanes;
  const RowLoops loops(task);
  const int64_t best = Interpreter<T>::best_tile(task.program);
  const int64_t rows = loops.size(1), cols = loops.size(0);
  // Square tiles let a transposed tensor be moved in whole vectors.
  const int64_t most_cols = has_transposed(loops) ? 32 : best;
  const int64_t tile_cols = loops.whole_rows ? cols : std::min(cols, most_cols);
  const int64_t width = round_up(tile_cols, kLanes);
  const int64_t tile_rows = std::clamp<int64_t>(best / width, 1, rows);
  const int64_t across = ceil_div(cols, tile_cols), down = ceil_div(rows, tile_rows);
  const int64_t tile_work = tile_rows * width * task.program.steps.size();

  parallel_for(loops.count(2) * down * across, ceil_div(kElementGrain, tile_work),
               [&](int64_t begin, int64_t end) {
                 Interpreter<T> interpreter(task.program, tile_rows * width);
                 Tile tiles[RowLoops::kMaxTensors];
                 for (int64_t tile = begin; tile < end; ++tile) {
                   const int64_t col = tile % across * tile_cols;
                   const int64_t row = tile / across % down * tile_rows;
                   locate(loops, tiles, tile / across / down, row, col);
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
