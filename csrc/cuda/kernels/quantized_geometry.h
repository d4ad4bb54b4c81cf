// How a quantized matmul is spread over a GPU.
//
// A block of threads takes one panel, or a half or a quarter of its features, and up to two tiles
// of the input's rows. Its warps share out the depth, and add their sums in a fixed order. So there
// is one launch, with no workspace and no atomics.
#pragma once

#include <algorithm>

#include "common/quantized.h"
#include "core/dims.h"

namespace rt::cuda {

struct QuantizedGeometry {
  static constexpr int kTileRows = 8, kMostTiles = 2, kMostParts = 4, kMostWarps = 16;
  // A lane loads this many blocks of weights before it waits for the first. With 32 warps on each
  // multiprocessor, 40 KB of int4 are then in flight there: 1.6 us of an H100's bandwidth.
  static constexpr int kRunBlocks = 4;

  // A panel is cut into `parts`. A warp makes up for the missing features by taking as many places
  // along the depth at once, and a tile then has as many times fewer rows.
  uint32_t parts, tiles;
  uint32_t panels, row_groups;
  uint32_t warps, factors;  // A block has so many warps for each factor: two if one is a gate.
  // The depth in turns of a warp: first the `runs`, of kRunBlocks whole blocks of weights for each
  // part, and then the `rest`, of one block, whose input is read element by element.
  uint32_t runs, rest;

  struct Matmul {
    int64_t rows, panels, depth;
    DType dtype;
    bool reads_packs = true, gated = false;
  };

  static QuantizedGeometry plan(const Matmul& matmul, int multiprocessors) {
    const auto row_groups = [&](int parts) {
      return ceil_div(matmul.rows, kMostTiles * kTileRows / parts);
    };
    const auto blocks = [&](int parts) { return matmul.panels * parts * row_groups(parts); };
    int parts = 1;
    while (parts < kMostParts && blocks(2 * parts) <= 2 * multiprocessors) parts *= 2;

    QuantizedGeometry geometry;
    geometry.parts = parts;
    geometry.tiles = matmul.rows > kTileRows / parts ? kMostTiles : 1;
    geometry.panels = matmul.panels;
    geometry.row_groups = row_groups(parts);
    geometry.factors = matmul.gated ? 2 : 1;
    const int64_t run_blocks = kRunBlocks * parts;
    geometry.runs = matmul.reads_packs ? matmul.depth / (run_blocks * quantized::kBlockCols) : 0;
    geometry.rest =
        ceil_div(quantized::block_count(matmul.depth) - geometry.runs * run_blocks, parts);
    // As many warps as all run at once, and then no more than finish in as few rounds. The kernel
    // for one tile of halves takes 64 registers, and the others up to 128.
    const int64_t resident = is_half(matmul.dtype) && geometry.tiles == 1 ? 32 : 16;
    const int64_t room = multiprocessors * resident / blocks(parts);
    const int64_t most = std::clamp<int64_t>(room, 4, kMostWarps) / geometry.factors;
    const int64_t turns = geometry.runs + geometry.rest;
    geometry.warps = ceil_div(turns, ceil_div(turns, most));
    return geometry;
  }

  constexpr uint32_t threads() const { return 32 * warps * factors; }
};

}  // namespace rt::cuda
