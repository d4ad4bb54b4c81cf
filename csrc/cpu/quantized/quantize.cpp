// Chooses each block's scales, offsets and codes. A lane works on one row of the block.
#include "common/quantized_tasks.h"
#include "core/parallel.h"
#include "cpu/kernels/tile.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

using namespace quantized;
using V = Vec<float>;
using Bits = Vec<uint32_t>;
using Columns = std::span<const V>;

constexpr float kTopCode = 15;

// The two formats that it makes.
struct Int8Block {
  uint32_t words[8][kPanelRows];
  uint16_t scales[kPanelRows];
};
struct Int4Block {
  uint32_t words[4][kPanelRows];
  uint16_t scales[kPanelRows], offsets[kPanelRows];
};
static_assert(sizeof(Int8Block) == kInt8.block_bytes() && sizeof(Int4Block) == kInt4.block_bytes());

// Stores the nearest bfloat16, and returns it.
V store_bfloat16(uint16_t* target, V value) {
  const Bits wide = bit_cast<uint32_t>(value);
  const Bits rounded = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  for (int lane = 0; lane < V::kLanes; ++lane) target[lane] = rounded[lane];
  return bit_cast<float>(rounded << 16);
}

// A division, because the reciprocal of a tiny scale overflows.
Bits nearest_code(V value, V scale, float lowest, float highest) {
  const V steps = select(scale > 0, value / scale, V(0));
  return bit_cast<uint32_t>(convert<int32_t>(rint(min(max(steps, lowest), highest))));
}

void add_code(uint32_t* words, Bits code, int shift) {
  (Bits::load(words) | code << shift).store(words);
}

// Rounding the scale to nearest moves the largest weight by under half a step: its code is 127.
void encode(Int8Block& block, int row, Columns values) {
  V largest = 0;
  for (const V value : values) largest = max(largest, abs(value));
  const V scale = store_bfloat16(&block.scales[row], largest / 127);
  for (size_t col = 0; col < values.size(); ++col) {
    add_code(&block.words[word_of(8, col)][row], nearest_code(values[col], scale, -127, 127) & 0xff,
             shift_of(8, col));
  }
}

// Sixteen evenly spaced levels, and their squared error.
struct Grid {
  V scale, offset, error;
};

// Searches for the grid that fits values in [0, 1] best. The error has many local minima, so it
// starts from many grids, and improves each by least squares on the codes that it gives.
class GridSearch {
 public:
  GridSearch(Columns values, const V* importance) : values_(values), importance_(importance) {
    for (size_t i = 0; i < values.size(); ++i) {
      count_ = count_ + importance[i];
      sum_ = fma(importance[i], values[i], sum_);
      squares_ = fma(importance[i] * values[i], values[i], squares_);
    }
  }

  Grid run() {
    // How far past each end of the grid the extreme value starts, in steps.
    constexpr float kOverhangs[] = {0, -1, -0.5, -0.25, 0.25, 0.5, 0.8};
    for (const float below : kOverhangs) {
      for (const float above : kOverhangs) {
        const float steps = kTopCode + below + above;
        improve(steps, -below);
      }
    }
    for (int round = 0; round < 3; ++round) improve(1 / best_.scale, -best_.offset / best_.scale);
    return best_;
  }

 private:
  // Starts from the codes round(value * factor + shift).
  void improve(V factor, V shift) {
    V codes = 0, code_squares = 0, products = 0;
    for (size_t i = 0; i < values_.size(); ++i) {
      const V code = rint(min(max(fma(values_[i], factor, shift), 0), kTopCode));
      const V weighted = importance_[i] * code;
      codes = codes + weighted;
      code_squares = fma(weighted, code, code_squares);
      products = fma(weighted, values_[i], products);
    }
    const V scale = (count_ * products - codes * sum_) / (count_ * code_squares - codes * codes);
    const V offset = (sum_ - scale * codes) / count_;
    const V error = squares_ - scale * products - offset * sum_;
    // The margin is above the rounding error, so weights that lie on a grid already stay there.
    // Equal values give NaN, and keep the first grid.
    const auto better = error < best_.error - squares_ * 1e-6f;
    best_ = {select(better, scale, best_.scale), select(better, offset, best_.offset),
             select(better, error, best_.error)};
  }

  const Columns values_;
  const V* const importance_;
  V count_ = 0, sum_ = 0, squares_ = 0;
  Grid best_{1 / kTopCode, 0, std::numeric_limits<float>::infinity()};
};

void encode(Int4Block& block, int row, Columns values) {
  V lowest = values[0], highest = values[0];
  for (const V value : values) lowest = min(lowest, value), highest = max(highest, value);
  const V range = highest - lowest, largest = max(-lowest, highest);
  V unit[kBlockCols], importance[kBlockCols], squares = 0;
  for (size_t col = 0; col < values.size(); ++col) {
    unit[col] = (values[col] - lowest) / range;
    const V relative = values[col] / largest;
    squares = squares + (importance[col] = relative * relative);
  }
  // Large weights count for more, or least squares would shrink them to suit the many small ones.
  const V typical = squares / values.size();
  for (size_t col = 0; col < values.size(); ++col) importance[col] = importance[col] + typical;

  const Grid grid = GridSearch({unit, values.size()}, importance).run();
  const V scale = store_bfloat16(&block.scales[row], grid.scale * range);
  const V offset = store_bfloat16(&block.offsets[row], fma(grid.offset, range, lowest));
  for (size_t col = 0; col < values.size(); ++col) {
    add_code(&block.words[word_of(4, col)][row],
             nearest_code(values[col] - offset, scale, 0, kTopCode), shift_of(4, col));
  }
}

template <class Block>
void quantize(const QuantizeTask& task) {
  const int64_t rows = task.weight.size(0), cols = task.weight.size(1), blocks = block_count(cols);
  const Tile weight = Tile::matrix(task.weight);
  Block* const matrix = reinterpret_cast<Block*>(task.out.bytes());
  const int64_t grain = kElementGrain / (kPanelRows * kBlockCols);
  parallel_for(panel_count(rows) * blocks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t top = at / blocks * kPanelRows, left = at % blocks * kBlockCols;
      const int64_t width = std::min<int64_t>(kBlockCols, cols - left);
      Block& block = matrix[at] = {};
      for (int row = 0; row < kPanelRows && top + row < rows; row += V::kLanes) {
        V values[kBlockCols] = {};
        copy_tile(Tile::of(reinterpret_cast<float*>(values), 1, V::kLanes),
                  weight.at(top + row, left), std::min<int64_t>(V::kLanes, rows - top - row),
                  width);
        encode(block, row, Columns(values, width));
      }
      for (auto& words : block.words) {
        for (uint32_t& word : words) word ^= code_bias(task.format.bits) * 0x01010101u;
      }
    }
  });
}

}  // namespace

void VectorKernels::run(const QuantizeTask& task) const {
  &task.format == &kInt8 ? quantize<Int8Block>(task) : quantize<Int4Block>(task);
}

}  // namespace rt::cpu::RT_ISA
