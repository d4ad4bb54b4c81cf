// How matmuls are cut into tasks, given the caches and the number of workers.
#pragma once

#include <algorithm>

#include "core/dims.h"

namespace rt::cpu {

struct MatmulShape {
  int64_t batches, rows, cols, depth;
};

// The part of the output that a micro-kernel holds in registers.
struct RegisterTile {
  int64_t rows, cols, element_bytes;
};

// The size of the fewest equal pieces of `total` that are at most `most`, in multiples of `step`.
inline int64_t even_piece(int64_t total, int64_t most, int64_t step) {
  most = std::max(most / step, int64_t{1}) * step;
  return round_up(ceil_div(total, ceil_div(total, most)), step);
}

// For a matmul that packs B as it runs. A task is `rows` x `cols` of the output, made `depth` at a
// time, and consecutive tasks go down one block of columns.
struct Blocking {
  enum Packing {
    ByEachWorker,
    Ahead,     // Once, by all workers together, because many of them share each block.
    Streamed,  // B comes from memory and is used briefly, so each block is prefetched.
  };
  int64_t rows, cols, depth;
  Packing packing;
};

// What is contiguous in B, if it is a plain matrix.
enum class Contiguous { Nothing, Rows, Columns };

Blocking choose_blocking(const MatmulShape& shape, RegisterTile tile, int workers, Contiguous b);

// For a matmul whose B was packed beforehand, and whose depth is at most kMostPackedDepth at a
// time. A task is `cols` columns of one band of rows, and consecutive tasks go along a band.
struct PackedBlocking {
  int64_t bands, cols;
};

// The deeper a tile, the less its start and its stores count: about 1% at this depth.
inline constexpr int64_t kMostPackedDepth = 768;

PackedBlocking choose_packed_blocking(const MatmulShape& shape, RegisterTile tile, int workers);

}  // namespace rt::cpu
