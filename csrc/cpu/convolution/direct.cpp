// Treats a band of the padded image as one long row, and drops the columns that wrap around.
#include "core/parallel.h"
#include "cpu/convolution/algorithms.h"
#include "cpu/convolution/tap_planes.h"
#include "cpu/scratch.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int kMostVectors = 8, kMostFilters = 4;

template <class T>
struct Band {
  const T* planes;
  std::span<const int64_t> offsets;  // Of every tap of every channel.
  int64_t length;
  T* sums;
  int64_t sums_stride;
};

template <class T, int Filters, int Vectors>
[[gnu::flatten]] void filter_band(const Band<T>& band, const T* weights, const T* bias) {
  using V = Vec<T>;
  const int64_t depth = band.offsets.size();
  for (int64_t at = 0; at < band.length; at += Vectors * V::kLanes) {
    V sums[Filters][Vectors];
    unrolled<Filters * Vectors>(
        [&](int i) { sums[i / Vectors][i % Vectors] = bias ? bias[i / Vectors] : 0; });
    for (int64_t k = 0; k < depth; ++k) {
      const T* x = band.planes + band.offsets[k] + at;
      unrolled<Filters>([&](int f) {
        const V weight = weights[f * depth + k];
        unrolled<Vectors>(
            [&](int v) { sums[f][v] = fma(weight, V::load(x + v * V::kLanes), sums[f][v]); });
      });
    }
    unrolled<Filters * Vectors>([&](int i) {
      sums[i / Vectors][i % Vectors].store(band.sums + i / Vectors * band.sums_stride + at +
                                           i % Vectors * V::kLanes);
    });
  }
}

}  // namespace

template <class T>
void convolve_directly(const ConvolutionTask& task, const T* bias, const Epilogue& epilogue) {
  constexpr int64_t kBandElements = 16384, kOverrun = kMostVectors * Vec<T>::kLanes;
  const int64_t channels = task.weight.size(1), filters = task.out.size(1) / task.groups;
  const int64_t height = task.out.size(2), width = task.out.size(3);
  const int64_t row_elements = channels * width * task.stride[0] * task.stride[1];
  const int64_t bands = ceil_div(height, std::max<int64_t>(kBandElements / row_elements, 8));
  const int64_t band_rows = ceil_div(height, bands);
  const TapPlanes layout(task, band_rows);
  const int64_t depth = layout.offsets.size(), jobs = task.out.size(0) * task.groups * bands;

  parallel_tasks(jobs, worker_count(task.out.numel() * depth, kMatmulGrain / 2), [&](auto next) {
    const int64_t sums_stride = band_rows * layout.pitch + kOverrun;
    const Scratch<T> planes(channels * layout.channel_elements + kOverrun);
    const Scratch<T> sums(kMostFilters * sums_stride), staging(kMostFilters * depth);
    std::fill_n(planes.data() + channels * layout.channel_elements, kOverrun, 0);
    while (const auto job = next()) {
      const int64_t first_row = *job % bands * band_rows,
                    rows = std::min(band_rows, height - first_row);
      const int64_t group = *job / bands % task.groups, image = *job / bands / task.groups;
      for (int64_t i = 0; i < channels; ++i) {
        layout.fill(Tile::of(&planes[i * layout.channel_elements]), image, group * channels + i,
                    first_row);
      }
      const Band<T> band{planes.data(), layout.offsets, (rows - 1) * layout.pitch + width,
                         sums.data(), sums_stride};
      for (int64_t filter = group * filters, end = filter + filters; filter < end;) {
        const int64_t count = end - filter >= kMostFilters ? kMostFilters : 1;
        const T* weights =
            row_of(Tile::of(task.weight, filter * depth, 0, 1), count * depth, staging.data());
        const auto kernel =
            count == 1 ? filter_band<T, 1, kMostVectors> : filter_band<T, kMostFilters, 3>;
        kernel(band, weights, bias ? bias + filter : nullptr);
        for (int64_t i = 0; i < count; ++i, ++filter) {
          const int64_t offset = image * task.out.stride(0) + filter * task.out.stride(1);
          copy_tile(Tile::matrix(task.out, offset).at(first_row, 0),
                    Tile::of(&sums[i * sums_stride], layout.pitch), rows, width);
        }
        finish_block(epilogue, task.out, image,
                     {first_row * width, rows * width, filter - count, count});
      }
    }
  });
}

template void convolve_directly(const ConvolutionTask&, const float*, const Epilogue&);
template void convolve_directly(const ConvolutionTask&, const double*, const Epilogue&);

}  // namespace rt::cpu::RT_ISA
