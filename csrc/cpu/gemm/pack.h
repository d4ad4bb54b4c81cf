// A packed block of B[depth][cols] is a sequence of panels of kPanelCols columns, each dense. The
// last may be narrower: it is rounded up to whole vectors, with finite padding.
#pragma once

#include "cpu/gemm/micro_kernel.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

// The width of the panel that starts `cols_left` columns from the end.
template <class T>
int64_t panel_width(int64_t cols_left) {
  return std::min<int64_t>(kPanelCols<T>, round_up(cols_left, Vec<T>::kLanes));
}

template <class T>
void pack_panels(T* panels, const Tile& b, int64_t depth, int64_t cols);

}  // namespace rt::cpu::RT_ISA
