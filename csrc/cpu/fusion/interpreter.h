// Runs a program on one tile at a time. Each step is one call of an elementwise loop over the
// whole tile, whose intermediate results stay in the L1 cache.
#pragma once

#include "common/program.h"
#include "cpu/caches.h"
#include "cpu/kernels/elementwise_loops.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"
#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

template <class T>
class Interpreter {
 public:
  static constexpr int kLanes = Vec<T>::kLanes;

  // The largest tile, in elements, whose working values fit half of the L1 cache together.
  static int64_t best_tile(const Program& program) {
    const int64_t fitting = caches().l1_bytes / 2 / sizeof(T) / (program.slots + 1);
    return round_up(std::max<int64_t>(fitting, 512), 8 * kLanes);
  }

  // For tiles of up to `capacity` elements, with their rows rounded up to whole vectors.
  Interpreter(const Program& program, int64_t capacity);

  // `tiles` are the inputs and then the outputs. Those with a column stride of 0 hold one value
  // for each row. An only output may be an input of an elementwise program.
  void run(const Tile* tiles, int64_t rows, int64_t cols);

 private:
  T* slot(int index) const { return memory_.data() + index * capacity_; }
  T* numbers() const { return slot(program_.slots + program_.inputs); }
  Stream<T> stage(const Tile& input, T* buffer) const;

  const Program& program_;
  const int64_t capacity_;
  const Scratch<T> memory_;
  int64_t rows_ = 0, cols_ = 0, width_ = 0;  // Of the tile in hand; the width is whole vectors.
};

}  // namespace rt::cpu::RT_ISA
