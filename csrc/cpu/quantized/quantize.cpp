// Chooses each block's scales, offsets and codes. A lane works on one row of the block.
#include <vector>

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

V nearest_bfloat16(V value) {
  const Bits wide = bit_cast<uint32_t>(value);
  return bit_cast<float>((wide + 0x7fff + (wide >> 16 & 1)) >> 16 << 16);
}

void store_bfloat16(uint16_t* target, V value) {
  const Bits wide = bit_cast<uint32_t>(value);
  for (int lane = 0; lane < V::kLanes; ++lane) target[lane] = wide[lane] >> 16;
}

// A division, because the reciprocal of a tiny scale overflows.
V steps_of(V value, V scale) { return select(scale > 0, value / scale, V(0)); }

V nearest_code(V steps, float lowest, float highest) {
  return rint(min(max(steps, lowest), highest));
}

template <class Block>
void add_code(Block& block, int row, int col, V code) {
  constexpr int kBits = std::extent_v<decltype(Block::words)>;
  uint32_t* const words = &block.words[word_of(kBits, col)][row];
  const Bits bits = bit_cast<uint32_t>(convert<int32_t>(code)) & 0xff;
  (Bits::load(words) | bits << shift_of(kBits, col)).store(words);
}

// Coarser scales cost little, and one of them will put the columns that matter near to codes.
V search_scale(Columns values, V largest, const float* importance) {
  V best = 0, least_error = std::numeric_limits<float>::infinity();
  for (int top_code = 127; top_code >= 120; --top_code) {
    const V scale = nearest_bfloat16(largest / top_code);
    V error = 0;
    for (size_t col = 0; col < values.size(); ++col) {
      const V steps = steps_of(values[col], scale), miss = steps - nearest_code(steps, -127, 127);
      error = fma(miss * miss, importance[col], error);
    }
    error = error / (top_code * top_code);
    best = select(error < least_error, scale, best);
    least_error = min(error, least_error);
  }
  return best;
}

// Rounding the scale to nearest moves the largest weight by under half a step: it is not clipped.
void encode(Int8Block& block, int row, Columns values, const float* importance) {
  V largest = 0;
  for (const V value : values) largest = max(largest, abs(value));
  const V scale =
      importance ? search_scale(values, largest, importance) : nearest_bfloat16(largest / 127);
  store_bfloat16(&block.scales[row], scale);
  for (size_t col = 0; col < values.size(); ++col) {
    add_code(block, row, col, nearest_code(steps_of(values[col], scale), -127, 127));
  }
}

// Sixteen evenly spaced levels.
struct Grid {
  V scale, offset;

  V code_of(V value) const { return nearest_code(steps_of(value - offset, scale), 0, kTopCode); }
  V level(V code) const { return fma(code, scale, offset); }

  void store(Int4Block& block, int row) const {
    store_bfloat16(&block.scales[row], scale);
    store_bfloat16(&block.offsets[row], offset);
  }
};

// Searches for the grid that fits values in [lowest, lowest + 1] best, and leaves none more than
// `overhang` steps past its ends. The error has many local minima, so it starts from many grids,
// and improves each by least squares on the codes that it gives.
class GridSearch {
 public:
  GridSearch(Columns values, const V* importance, V lowest, float overhang)
      : values_(values), importance_(importance), lowest_(lowest), overhang_(overhang) {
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
        improve(steps, -below - lowest_ * steps);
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
    const V beyond = max(offset - lowest_, lowest_ + 1 - fma(scale, kTopCode, offset));
    // The margin is above the rounding error, so weights that lie on a grid already stay there.
    // Equal values give NaN, and keep the first grid.
    const auto better = (error < error_ - squares_ * 1e-6f) & (beyond < overhang_ * scale);
    best_ = {select(better, scale, best_.scale), select(better, offset, best_.offset)};
    error_ = select(better, error, error_);
  }

  const Columns values_;
  const V* const importance_;
  const V lowest_;
  const float overhang_;
  V count_ = 0, sum_ = 0, squares_ = 0;
  Grid best_{1 / kTopCode, lowest_};
  V error_ = std::numeric_limits<float>::infinity();
};

std::pair<V, V> extremes(Columns values) {
  V lowest = values[0], highest = values[0];
  for (const V value : values) lowest = min(lowest, value), highest = max(highest, value);
  return {lowest, highest};
}

// Where nothing is known of the inputs, large weights count for more. Otherwise least squares
// would shrink them to suit the many small ones.
Grid fit_by_size(Columns values) {
  const auto [lowest, highest] = extremes(values);
  const V range = highest - lowest, largest = max(-lowest, highest);
  V unit[kBlockCols], importance[kBlockCols], squares = 0;
  for (size_t col = 0; col < values.size(); ++col) {
    unit[col] = (values[col] - lowest) / range;
    const V relative = values[col] / largest;
    squares = squares + (importance[col] = relative * relative);
  }
  const V typical = squares / values.size();
  for (size_t col = 0; col < values.size(); ++col) importance[col] = importance[col] + typical;

  constexpr float kAny = std::numeric_limits<float>::infinity();
  const Grid grid = GridSearch({unit, values.size()}, importance, 0, kAny).run();
  return {nearest_bfloat16(grid.scale * range), nearest_bfloat16(fma(grid.offset, range, lowest))};
}

Grid fit_by_importance(Columns values, const float* importance) {
  // Other inputs may use a column that these left idle, so no weight is clipped by much.
  constexpr float kOverhang = 1.5;
  const auto [lowest, highest] = extremes(values);
  const V range = highest - lowest;
  V unit[kBlockCols], weights[kBlockCols], count = 0, sum = 0;
  for (size_t col = 0; col < values.size(); ++col) {
    unit[col] = steps_of(values[col] - lowest, range);
    count = count + (weights[col] = importance[col]);
    sum = fma(weights[col], unit[col], sum);
  }
  // About their mean, one heavy column does not drown the others in the sums' rounding errors.
  const V mean = sum / count;
  for (size_t col = 0; col < values.size(); ++col) unit[col] = unit[col] - mean;

  const Grid grid = GridSearch({unit, values.size()}, weights, -mean, kOverhang).run();
  // The scale's rounding turns the grid about the mean too.
  const V scale = nearest_bfloat16(grid.scale * range);
  return {scale, nearest_bfloat16(fma(grid.offset / grid.scale, scale, fma(mean, range, lowest)))};
}

void encode(Int4Block& block, int row, Columns values, const float* importance) {
  const Grid grid = importance ? fit_by_importance(values, importance) : fit_by_size(values);
  grid.store(block, row);
  for (size_t col = 0; col < values.size(); ++col) {
    add_code(block, row, col, grid.code_of(values[col]));
  }
}

// A vector of rows of one block, with zeros past the matrix's last row.
struct Strip {
  Strip(const Tensor& weight, int64_t top, int64_t left)
      : width(std::min<int64_t>(kBlockCols, weight.size(1) - left)) {
    copy_tile(Tile::of(reinterpret_cast<float*>(values), 1, V::kLanes),
              Tile::matrix(weight).at(top, left),
              std::min<int64_t>(V::kLanes, weight.size(0) - top), width);
  }

  const int width;
  V values[kBlockCols] = {};
};

template <class Block>
void quantize(const QuantizeTask& task) {
  const int64_t rows = task.weight.size(0), blocks = block_count(task.weight.size(1));
  Block* const matrix = reinterpret_cast<Block*>(task.out.bytes());
  const int64_t grain = kElementGrain / (kPanelRows * kBlockCols);
  parallel_for(panel_count(rows) * blocks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t top = at / blocks * kPanelRows, left = at % blocks * kBlockCols;
      Block& block = matrix[at] = {};
      for (int row = 0; row < kPanelRows && top + row < rows; row += V::kLanes) {
        const Strip strip(task.weight, top + row, left);
        encode(block, row, Columns(strip.values, strip.width),
               task.importance ? task.importance + left : nullptr);
      }
      for (auto& words : block.words) {
        for (uint32_t& word : words) word ^= code_bias(task.format.bits) * 0x01010101u;
      }
    }
  });
}

// Rounds the block whose columns have the turns from `first` on. `errors` holds what each earlier
// turn's weight lost, and gets those of this block.
[[gnu::flatten]] void encode_in_turn(const QuantizeTask& task, Int4Block& block, int row,
                                     const Strip& strip, int64_t first, V* errors) {
  const int64_t cols = task.weight.size(1);
  const int width = std::min<int64_t>(strip.width, cols - first);
  const auto column = [&](int turn) { return task.order[first + turn] % kBlockCols; };
  const auto shares = [&](int turn) { return task.feedback + (first + turn) * cols; };

  // Eight sums hide the latency of a multiply-add.
  constexpr int kTogether = 8;
  V owed[kBlockCols] = {};
  for (int turn = 0; turn < width; turn += kTogether) {
    V sums[kTogether] = {};
    const float* rows[kTogether];
    unrolled<kTogether>([&](int i) { rows[i] = shares(std::min(turn + i, width - 1)); });
    for (int64_t earlier = 0; earlier < first; ++earlier) {
      unrolled<kTogether>(
          [&](int i) { accumulate(sums[i], errors[earlier], V(rows[i][earlier])); });
    }
    unrolled<kTogether>([&](int i) { owed[turn + i] = sums[i]; });
  }

  // The grid is fitted to the values that would pay that off. A block of small weights is not
  // made coarse for the errors of large ones, so none moves by more than two steps.
  const auto [lowest, highest] = extremes(Columns(strip.values, strip.width));
  const V limit = (highest - lowest) * (2 / kTopCode);
  V moves[kBlockCols], targets[kBlockCols] = {};
  for (int turn = 0; turn < width; ++turn) {
    V move = owed[turn];
    for (int i = 0; i < turn; ++i) move = fma(moves[i], -shares(turn)[first + i], move);
    moves[turn] = min(max(move, -limit), limit);
    targets[turn] = strip.values[column(turn)] + moves[turn];
  }
  const Grid grid = fit_by_importance(Columns(targets, width), task.importance + first);
  grid.store(block, row);

  V misses[kBlockCols];
  for (int turn = 0; turn < width; ++turn) {
    V move = 0;
    for (int i = 0; i < turn; ++i) move = fma(misses[i], shares(turn)[first + i], move);
    const V code = grid.code_of(targets[turn] + min(max(move, -limit), limit));
    add_code(block, row, column(turn), code);
    misses[turn] = targets[turn] - grid.level(code);
    errors[first + turn] = strip.values[column(turn)] - grid.level(code);
  }
}

void quantize_with_feedback(const QuantizeTask& task) {
  const int64_t rows = task.weight.size(0), cols = task.weight.size(1), blocks = block_count(cols);
  Int4Block* const matrix = reinterpret_cast<Int4Block*>(task.out.bytes());
  parallel_for(panel_count(rows), 1, [&](int64_t begin, int64_t end) {
    std::vector<V> errors(kPanelRows / V::kLanes * cols);
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t top = panel * kPanelRows;
      std::fill_n(matrix + panel * blocks, blocks, Int4Block{});
      for (int64_t first = 0; first < cols;) {
        const int64_t index = task.order[first] / kBlockCols, left = index * kBlockCols;
        for (int row = 0; row < kPanelRows && top + row < rows; row += V::kLanes) {
          encode_in_turn(task, matrix[panel * blocks + index], row, {task.weight, top + row, left},
                         first, &errors[row / V::kLanes * cols]);
        }
        first += std::min<int64_t>(kBlockCols, cols - left);
      }
    }
  });
}

}  // namespace

void VectorKernels::run(const QuantizeTask& task) const {
  if (task.feedback) return quantize_with_feedback(task);
  &task.format == &kInt8 ? quantize<Int8Block>(task) : quantize<Int4Block>(task);
}

}  // namespace rt::cpu::RT_ISA
