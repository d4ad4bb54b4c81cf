#include "cpu/quantized/one_row.h"

#include "cpu/kernels/fold.h"

namespace rt::cpu::RT_ISA {

void multiply_one_row(const FusedQuantizedMatmulTask& task, const Job& job,
                      const MicroKernel& kernel, const RoundedInput& input, Upcoming upcoming) {
  using V = Vec<float>;
  using quantized::kPanelRows;
  constexpr int64_t kMostCols = 512;
  const QuantizedLayer& layer = *job.layer;
  const quantized::Format& format = *layer.weight.format;
  const quantized::Matrix matrix = layer.weight.matrix();
  const int64_t panel_words = matrix.blocks * format.block_words();
  const uint32_t* panel = matrix.block(job.first_strip * kStripPanels, 0).words;
  const Activations activations = input.at(0, 0);
  const Outliers& outliers = input.outliers();
  const bool is_gated = task.gated && &layer != task.layers.data();

  const int64_t last = std::min(job.last_strip * kStripWidth, layer.width);
  for (int64_t first = job.first_strip * kStripWidth; first < last; first += kMostCols) {
    const int64_t cols = std::min(kMostCols, last - first), column = job.first_column + first;
    alignas(64) float totals[kMostCols], staging[kMostCols];
    for (float* sums = totals; sums < totals + cols; sums += kPanelRows) {
      fill_padded(sums, kPanelRows, 0);
      kernel.multiply_panel[0](sums, activations, panel, format, upcoming, matrix.blocks);
      if (!outliers.empty()) outliers.add_to_only_row(sums, panel, format);
      panel += panel_words, upcoming.next += panel_words * sizeof(uint32_t);
    }

    const auto combine = [&](const Tile& other, auto function) {
      map_row(totals, cols, function, totals, row_of(other, cols, staging));
    };
    const auto add = [](V a, V b) { return a + b; };
    const Tile out = Tile::matrix(task.out).at(0, column);
    if (layer.bias) combine(Tile::of(*layer.bias, 0, 0, layer.bias->stride(0)).at(0, first), add);
    if (task.residual) combine(Tile::matrix(*task.residual).at(0, column), add);
    if (is_gated) combine(out, [](V a, V gate) { return a * gate; });
    copy_tile(out, Tile::of(totals), 1, cols);
  }
}

}  // namespace rt::cpu::RT_ISA
