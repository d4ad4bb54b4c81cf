#pragma once

#include "common/quantized_tasks.h"
#include "cpu/quantized/outliers.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {

// One strip's columns of a quantized matmul's output.
class Output {
 public:
  // The layer's columns begin at `first_column`. The outliers' table is that of this strip.
  Output(const FusedQuantizedMatmulTask& task, const QuantizedLayer& layer, int64_t first_column,
         int64_t strip, const Outliers& outliers, const float* table)
      : outliers_(outliers),
        table_(table),
        width_(std::min<int64_t>(kStripWidth, layer.width - strip * kStripWidth)),
        out_(Tile::matrix(task.out).at(0, first_column + strip * kStripWidth)),
        is_gated_(task.gated && &layer != task.layers.data()),
        residual_(is_gated_ ? out_
                  : task.residual
                      ? Tile::matrix(*task.residual).at(0, first_column + strip * kStripWidth)
                      : Tile::of(kZeros)),
        writes_in_place_(out_.has_rows_of<float>() && width_ == kStripWidth),
        reads_in_place_(!(task.residual || is_gated_) ||
                        (residual_.has_rows_of<float>() && width_ == kStripWidth)) {
    if (const Tensor* given = layer.bias) {
      const Tile bias = Tile::of(*given, 0, 0, given->stride(0)).at(0, strip * kStripWidth);
      copy_tile(Tile::of(bias_), bias, 1, width_);
    }
  }

  // The rows are too far apart for the processor to fetch them ahead by itself.
  void fetch(int64_t first, int64_t rows) const {
    for (const Tile* tile : {&out_, &residual_}) {
      const int64_t stride = tile->row_stride * size_of(tile->dtype);
      for (int64_t row = first; stride && row < first + rows; ++row) {
        for (int at = 0; at < kStripWidth * int{sizeof(float)}; at += kCacheLine) {
          prefetch(tile->data + row * stride + at);
        }
      }
    }
  }

  // Adds the outliers, the bias and the residual to some rows' totals, and stores them.
  void finish(int64_t first, int64_t rows, float* totals) const {
    if (!outliers_.empty()) outliers_.add(totals, table_, first, rows);
    const Tile out = out_.at(first, 0), residual = residual_.at(first, 0);
    const Tile staged = Tile::of(totals, kStripWidth), target = writes_in_place_ ? out : staged;
    float copied[kStripWidth] = {};
    for (int64_t row = 0; row < rows; ++row) {
      if (!reads_in_place_) copy_tile(Tile::of(copied), residual.at(row, 0), 1, width_);
      const float* const addend =
          reads_in_place_ ? residual.as<float>() + row * residual.row_stride : copied;
#pragma GCC unroll 4
      for (int at = 0; at < kStripWidth; at += V::kLanes) {
        const V sum = V::load(totals + row * kStripWidth + at) + V::load(bias_ + at);
        const V other = V::load(addend + at);
        (is_gated_ ? sum * other : sum + other)
            .store(target.as<float>() + row * target.row_stride + at);
      }
    }
    if (!writes_in_place_) copy_tile(out, staged, rows, width_);
  }

 private:
  using V = Vec<float>;
  static constexpr float kZeros[kStripWidth] = {};

  const Outliers& outliers_;
  const float* const table_;
  const int64_t width_;
  const Tile out_;
  const bool is_gated_;  // Then the output holds the gates, which take the place of a residual.
  const Tile residual_;
  const bool writes_in_place_, reads_in_place_;
  float bias_[kStripWidth] = {};
};

}  // namespace rt::cpu::RT_ISA
