#pragma once

#include <vector>

#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

// A layout of one input channel in which every tap of the filter reads consecutive elements.
//
// The channel is zero-padded, and split into one plane for each phase of the stride that some tap
// falls on. Output (y, x) then finds a tap's input at `offsets[tap] + y * pitch + x`, whatever
// the stride, padding and dilation, with no bounds to check.
class TapPlanes {
 public:
  // Large enough for `out_rows` rows of output.
  TapPlanes(const ConvolutionTask& task, int64_t out_rows);

  // Lays out what the output needs from `first_out_row` on. `target` is a dense array.
  void fill(const Tile& target, int64_t image, int64_t channel, int64_t first_out_row) const;

  int64_t pitch;
  int64_t channel_elements;
  // For every element of a filter, in the order of its memory. Channels follow one another.
  std::vector<int64_t> offsets;

 private:
  struct Axis {
    std::vector<int64_t> phases;
    std::vector<int64_t> tap_phase, tap_shift;
    int64_t extent;
  };
  static Axis split(int64_t taps, int64_t stride, int64_t dilation, int64_t outputs);

  const ConvolutionTask& task_;
  const Axis vertical_, horizontal_;
};

}  // namespace rt::cpu::RT_ISA
