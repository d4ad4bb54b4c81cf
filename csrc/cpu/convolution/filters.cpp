#include "cpu/convolution/filters.h"

#include "core/parallel.h"
#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_ISA {

FilterPacker::FilterPacker(const Tensor& weight, const float* scale)
    : weight_(weight), scale_(scale), places_(weight.numel() / weight.size(0)) {
  const Dims &shape = weight.shape(), &strides = weight.strides();
  const int64_t channels = shape[1], step = strides[1];
  for (int64_t tap = 0; tap < shape[2] * shape[3]; ++tap) {
    int64_t* const first = &places_[tap / shape[3] * strides[2] + tap % shape[3] * strides[3]];
    for (int64_t c = 0; c < channels; ++c) first[c * step] = (tap * channels + c) * kPackedCols;
  }
}

[[gnu::flatten]] void FilterPacker::pack(float* panels, int64_t first_filter,
                                         int64_t filters) const {
  using V = Vec<float>;
  const int64_t depth = this->depth(), *const places = places_.data();
  for (int64_t col = 0; col < round_up(filters, kPackedCols); col += V::kLanes) {
    float* const target = panels + col / kPackedCols * depth * kPackedCols + col % kPackedCols;
    const int64_t lanes = std::min<int64_t>(filters - col, V::kLanes);
    if (lanes < V::kLanes) {
      for (int64_t k = 0; k < depth; ++k) V(0).store(target + k * kPackedCols);
      if (lanes <= 0) continue;
    }
    const float* const source = weight_.data<float>() + (first_filter + col) * depth;
    const float* const factors = scale_ ? scale_ + first_filter + col : nullptr;
    if (lanes < V::kLanes || depth < V::kLanes) {
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const float factor = factors ? factors[lane] : 1;
        for (int64_t k = 0; k < depth; ++k)
          target[places[k] + lane] = source[lane * depth + k] * factor;
      }
      continue;
    }
    const V factor = factors ? V::load(factors) : V(1);
    for (int64_t next = 0; next < depth; next += V::kLanes) {
      const int64_t k = std::min(next, depth - V::kLanes);  // The last square may overlap.
      for_each_column(source + k, depth,
                      [&](int i, V column) { (column * factor).store(target + places[k + i]); });
    }
  }
}

Tensor FilterPacker::packed(int64_t groups) const {
  const int64_t filters = weight_.size(0) / groups, panels = ceil_div(filters, kPackedCols);
  const int64_t panel_elements = depth() * kPackedCols;
  const Tensor all =
      Tensor::empty(weight_.device(), {groups, panels, panel_elements}, DType::Float32);
  parallel_for(
      groups * panels, ceil_div(kElementGrain, panel_elements), [&](int64_t panel, int64_t end) {
        for (; panel < end; ++panel) {
          const int64_t first = panel % panels * kPackedCols;
          pack(all.data<float>() + panel * panel_elements, panel / panels * filters + first,
               std::min<int64_t>(kPackedCols, filters - first));
        }
      });
  return all;
}

}  // namespace rt::cpu::RT_ISA
