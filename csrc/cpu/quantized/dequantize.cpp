#include "common/quantized.h"
#include "core/parallel.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

using namespace quantized;
using V = Vec<float>;

template <class Block>
void decode_block(float (&values)[kBlockCols][kPanelRows], const Block& block, float limit) {
  for (int row = 0; row < kPanelRows; row += V::kLanes) {
    const auto widen = [&](const uint16_t* bits) {
      return load_widened(reinterpret_cast<const BFloat16*>(bits + row));
    };
    for (int col = 0; col < kBlockCols; ++col) {
      const auto words =
          bit_cast<int32_t>(Vec<uint32_t>::load(&block.words[col * Block::kBits / 32][row]));
      V value;
      if constexpr (Block::kBits == 8) {
        value = convert<float>(words << (24 - col % 4 * 8) >> 24) * widen(block.scales);
      } else {
        value = fma(convert<float>(words >> (col % 4 * 8 + (col & 4)) & 15), widen(block.scales),
                    widen(block.offsets));
      }
      max(V(-limit), min(V(limit), value)).store(&values[col][row]);
    }
  }
}

template <class Block>
void decode_matrix(const DequantizeTask& task) {
  const int64_t rows = task.out.size(0), cols = task.out.size(1), blocks = task.packed.size(1);
  const Block* const matrix = reinterpret_cast<const Block*>(task.packed.bytes());
  const Tile out = Tile::matrix(task.out);
  const int64_t grain = kElementGrain / (kPanelRows * kBlockCols);
  parallel_for(panel_count(rows) * blocks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t row = at / blocks * kPanelRows, col = at % blocks * kBlockCols;
      float values[kBlockCols][kPanelRows];
      decode_block(values, matrix[at], largest_finite(out.dtype));
      copy_tile(out.at(row, col), Tile::of(values[0], 1, kPanelRows),
                std::min<int64_t>(kPanelRows, rows - row),
                std::min<int64_t>(kBlockCols, cols - col));
    }
  });
}

template <class Block>
void decode_rows(const DequantizeTask& task) {
  const int64_t cols = task.out.size(1), blocks = task.packed.size(1);
  const Block* const matrix = reinterpret_cast<const Block*>(task.packed.bytes());
  const int64_t* const index = task.index->data<int64_t>();
  const Tile out = Tile::matrix(task.out);
  const float limit = largest_finite(out.dtype);
  parallel_for(task.out.size(0), ceil_div(kElementGrain, cols), [&](int64_t begin, int64_t end) {
    const Scratch<float> values(blocks * kBlockCols);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = index[i];
      require(row >= 0 && row < task.rows, "an index is out of range");
      const int lane = row % kPanelRows;
      for (int64_t at = 0; at < blocks; ++at) {
        const Block& block = matrix[row / kPanelRows * blocks + at];
        const float scale = block.scale(lane), offset = block.offset(lane);
#pragma GCC unroll 8
        for (int col = 0; col < kBlockCols; ++col) {
          values[at * kBlockCols + col] =
              std::clamp(scale * block.code(lane, col) + offset, -limit, limit);
        }
      }
      copy_tile(out.at(i, 0), Tile::of(values.data()), 1, cols);
    }
  });
}

}  // namespace

void VectorKernels::run(const DequantizeTask& task) const {
  with_block_type(task.packed.size(2), [&]<class Block> {
    task.index ? decode_rows<Block>(task) : decode_matrix<Block>(task);
  });
}

}  // namespace rt::cpu::RT_ISA
