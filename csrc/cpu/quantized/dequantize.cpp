#include "common/quantized_tasks.h"
#include "core/parallel.h"
#include "cpu/kernels/tile.h"
#include "cpu/quantized/decode.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

using namespace quantized;
using V = Vec<float>;

template <int Bits>
void decode_matrix(const DequantizeTask& task) {
  const Matrix matrix = task.weight.matrix();
  const int64_t rows = task.out.size(0), cols = task.out.size(1), blocks = matrix.blocks;
  const Tile out = Tile::matrix(task.out);
  const int64_t grain = kElementGrain / (kPanelRows * kBlockCols);
  parallel_for(panel_count(rows) * blocks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t row = at / blocks * kPanelRows, col = at % blocks * kBlockCols;
      float values[kBlockCols][kPanelRows];
      decode_block<Bits>(values[0], kPanelRows, matrix.block(0, at), largest_finite(out.dtype));
      copy_tile(out.at(row, col), Tile::of(values[0], 1, kPanelRows),
                std::min<int64_t>(kPanelRows, rows - row),
                std::min<int64_t>(kBlockCols, cols - col));
    }
  });
}

RT_INLINE Vec<int32_t> load_bytes(const uint8_t* source) {
  Vec<int32_t> result;
  for (int lane = 0; lane < V::kLanes; ++lane) result.raw[lane] = source[lane];
  return result;
}

template <int Bits>
void decode_rows(const DequantizeTask& task) {
  const Matrix matrix = task.weight.matrix();
  const int64_t cols = task.out.size(1);
  const int64_t* const index = task.index->data<int64_t>();
  const Tile out = Tile::matrix(task.out);
  const float limit = largest_finite(out.dtype);
  parallel_for(task.out.size(0), ceil_div(kElementGrain, cols), [&](int64_t begin, int64_t end) {
    const Scratch<uint8_t> codes(matrix.blocks * kBlockCols);
    const Scratch<float> values(matrix.blocks * kBlockCols);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = index[i];
      require(row >= 0 && row < task.rows, "an index is out of range");
      const int lane = row % kPanelRows;
      // Each word is in a cache line of its own, so all are asked for before any is needed.
      for (int64_t at = 0; at < matrix.blocks; ++at) {
        const uint32_t* const words = matrix.block(row / kPanelRows, at).words + lane;
#pragma GCC unroll 8
        for (int col = 0; col < kBlockCols; col += 4) {
          const uint32_t four = words[word_of(Bits, col) * kPanelRows] >> shift_of(Bits, col) &
                                ((1u << Bits) - 1) * 0x01010101;
          std::memcpy(&codes[at * kBlockCols + col], &four, sizeof(four));
        }
      }
      for (int64_t at = 0; at < matrix.blocks; ++at) {
        const Block block = matrix.block(row / kPanelRows, at);
        const float scale = block.scale(lane), zero = block.zero_point(lane);
        const float offset = zero == 0 ? block.offset(lane) : 0;
        for (int64_t col = at * kBlockCols; col < (at + 1) * kBlockCols; col += V::kLanes) {
          const V code = convert<float>(load_bytes(&codes[col]) - code_bias(Bits));
          max(V(-limit), min(V(limit), (code - zero) * scale + offset)).store(&values[col]);
        }
      }
      copy_tile(out.at(i, 0), Tile::of(values.data()), 1, cols);
    }
  });
}

}  // namespace

void VectorKernels::run(const DequantizeTask& task) const {
  with_bits(*task.weight.format,
            [&]<int Bits> { task.index ? decode_rows<Bits>(task) : decode_matrix<Bits>(task); });
}

}  // namespace rt::cpu::RT_ISA
