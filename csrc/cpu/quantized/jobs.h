// How a quantized matmul is cut up for its threads.
#pragma once

#include <cmath>

#include "common/quantized_tasks.h"
#include "cpu/quantized/micro_kernel.h"

namespace rt::cpu::RT_ISA {

inline int64_t strips_of(const QuantizedLayer& layer) {
  return ceil_div(layer.weight.packed->size(0), kStripPanels);
}

// Some rows of the input times some strips of one matrix.
struct Job {
  const QuantizedLayer* layer;
  int64_t first_column;  // The layer's, in the output.
  int64_t first_row, rows, first_strip, last_strip;

  uintptr_t start() const { return address_of(first_strip); }
  uintptr_t address_of(int64_t strip) const {
    const Tensor& packed = *layer->weight.packed;
    const int64_t panel = std::min(strip * kStripPanels, packed.shape()[0]);
    return reinterpret_cast<uintptr_t>(packed.bytes() +
                                       panel * packed.shape()[1] * packed.shape()[2]);
  }
};

// Numbers the jobs: for each band, each worker's share of each matrix, in pieces. With one band, a
// worker thus starts on what a team has fetched for it.
class Jobs {
 public:
  // In place of `strips_each`: the pieces have ..., 5, 3, 1 parts of a share. They are few, and yet
  // the workers finish together, since those who help with another's share begin at its end.
  static constexpr int64_t kTapering = 0;

  Jobs(std::span<const QuantizedLayer> layers, int64_t rows, int64_t band, int workers,
       int64_t strips_each)
      : layers_(layers),
        rows_(rows),
        band_(band),
        workers_(workers),
        tapers_(strips_each == kTapering) {
    for (int i = 0; const QuantizedLayer& layer : layers) {
      const int64_t share = ceil_div(strips_of(layer), workers);
      per_share_ += pieces_[i++] =
          tapers_ ? int64_t(std::sqrt(share)) : ceil_div(share, strips_each);
    }
  }

  int64_t count() const { return ceil_div(rows_, band_) * workers_ * per_share_; }
  bool in_one_share(int64_t a, int64_t b) const {
    return std::min(a, b) >= 0 && a / per_share_ == b / per_share_;
  }

  Job operator[](int64_t number) const {
    const int64_t share = number / per_share_, first_row = share / workers_ * band_;
    int64_t piece = number % per_share_, column = 0;
    int i = 0;
    for (; piece >= pieces_[i]; ++i) piece -= pieces_[i], column += layers_[i].width;
    const auto parts_in_last = [&](int64_t pieces) { return tapers_ ? pieces * pieces : pieces; };
    const int64_t parts = parts_in_last(pieces_[i]), end = (share % workers_ + 1) * parts;
    const auto cut = [&](int64_t at) {
      return strips_of(layers_[i]) * (end - parts_in_last(pieces_[i] - at)) / (workers_ * parts);
    };
    return {&layers_[i], column,        first_row, std::min(band_, rows_ - first_row),
            cut(piece),  cut(piece + 1)};
  }

 private:
  const std::span<const QuantizedLayer> layers_;
  const int64_t rows_, band_, workers_;
  const bool tapers_;
  int64_t pieces_[kMaxRank], per_share_ = 0;
};

}  // namespace rt::cpu::RT_ISA
