#include "cpu/fusion/epilogue.h"

#include "cpu/fusion/interpreter.h"

namespace rt::cpu::RT_ISA {
namespace {

// x0 is the sum, and those of the scale, the bias and the residual that exist follow it.
std::shared_ptr<const Program> affine_program(const Epilogue& epilogue) {
  static constexpr const char* kPrograms[] = {nullptr,
                                              "add x0 x1 1",
                                              "add x0 x1 1",
                                              "add x0 x1 1; add t0 x2 1",
                                              "mul x0 x1",
                                              "scale_shift x0 x1 x2",
                                              "scale_shift x0 x1 x2",
                                              "scale_shift x0 x1 x2; add t0 x3 1"};
  const char* text = kPrograms[4 * !!epilogue.scale + 2 * !!epilogue.bias + !!epilogue.residual];
  return text ? Program::parse(text) : nullptr;
}

// tiles[0] is both the first input and the output.
template <class T>
void run_in_place(const Program& program, const Tile* tiles, int64_t rows, int64_t cols) {
  const int64_t best = Interpreter<T>::best_tile(program), tile_cols = std::min(cols, best);
  const int64_t tile_rows = best / round_up(tile_cols, Vec<T>::kLanes);
  Interpreter<T> interpreter(program, best);
  for (int64_t row = 0; row < rows; row += tile_rows) {
    for (int64_t col = 0; col < cols; col += tile_cols) {
      Tile parts[5];
      for (int i = 0; i < program.inputs; ++i) parts[i] = tiles[i].at(row, col);
      parts[program.inputs] = parts[0];
      interpreter.run(parts, std::min(tile_rows, rows - row), std::min(tile_cols, cols - col));
    }
  }
}

Tile positions_by_channels(const Tensor& tensor, int64_t image) {
  if (tensor.rank() == 2) return Tile::matrix(tensor);
  return Tile::of(tensor, image * tensor.stride(0), tensor.stride(tensor.size(3) > 1 ? 3 : 2),
                  tensor.stride(1));
}

}  // namespace

void finish_block(const Epilogue& epilogue, const Tensor& out, int64_t image,
                  const OutputBlock& block) {
  if (!has_work(epilogue)) return;
  Tile tiles[4] = {positions_by_channels(out, image)};
  int count = 1;
  for (const Tensor* vector : {epilogue.scale, epilogue.bias}) {
    if (vector) tiles[count++] = Tile::of(*vector, 0, 0, vector->stride(0));
  }
  if (epilogue.residual) tiles[count++] = positions_by_channels(*epilogue.residual, image);

  const bool transposed = block.channels == 1 || (tiles[0].col_stride != 1 && block.positions > 1);
  for (Tile& tile : std::span(tiles, count)) {
    tile = tile.at(block.first_position, block.first_channel);
    if (transposed) tile = tile.transposed();
  }
  const int64_t rows = transposed ? block.channels : block.positions;
  const int64_t cols = transposed ? block.positions : block.channels;
  const std::shared_ptr<const Program> affine = affine_program(epilogue);
  with_float_type(out.dtype(), [&]<class T> {
    for (const Program* program : {affine.get(), epilogue.activation}) {
      if (program) run_in_place<T>(*program, tiles, rows, cols);
    }
  });
}

}  // namespace rt::cpu::RT_ISA
