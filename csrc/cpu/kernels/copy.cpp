#include "cpu/kernels/tile_walk.h"

namespace rt::cpu::RT_ISA {

void VectorKernels::run(const CopyTask& task) const {
  constexpr int64_t kTileElements = 8192;
  const Tensor* source = task.source.tensor;
  alignas(8) std::byte element[8];
  Tensor number;
  if (!source) {
    with_type(task.out.dtype(), [&]<class T> { new (element) T(task.source.number.as<T>()); });
    source = &(number = Tensor::borrow(task.out.device(), element, {}, {}, task.out.dtype()));
  }
  const Tensor* const operands[] = {&task.out, source};
  TileWalk(operands, kTileElements)
      .run(2 * kElementGrain, [](const Tile* tiles, int64_t rows, int64_t cols) {
        copy_tile(tiles[0], tiles[1], rows, cols);
      });
}

}  // namespace rt::cpu::RT_ISA
