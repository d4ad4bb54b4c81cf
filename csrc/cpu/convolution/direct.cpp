// Treats a band of the padded image as one long row, and drops the columns that wrap around.
#include "core/parallel.h"
#include "cpu/convolution/algorithms.h"
#include "cpu/convolution/patches.h"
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

// Runs all the filters of a group over a band of up to `most_rows` lines of the output.
template <class T>
class GroupFilter {
  static_assert(kMostVectors * Vec<T>::kLanes <= kPatchOverrun<T>);

 public:
  GroupFilter(const PatchConvolution<T>& conv, int64_t pitch, int64_t most_rows)
      : conv_(conv),
        pitch_(pitch),
        depth_(conv.patches.offsets.size()),
        sums_stride_(most_rows * pitch + kPatchOverrun<T>),
        sums_(kMostFilters * sums_stride_),
        staging_(kMostFilters * depth_) {}

  void operator()(const T* planes, int64_t image, int64_t group, int64_t first_row,
                  int64_t rows) const {
    const Tensor& out = conv_.out;
    const int64_t filters = out.size(1) / conv_.groups, width = out.size(3);
    const Band<T> band{planes, conv_.patches.offsets, (rows - 1) * pitch_ + width, sums_.data(),
                       sums_stride_};
    for (int64_t filter = group * filters, end = filter + filters; filter < end;) {
      const int64_t count = end - filter >= kMostFilters ? kMostFilters : 1;
      const T* weights =
          row_of(Tile::of(conv_.weight, filter * depth_, 0, 1), count * depth_, staging_.data());
      const auto kernel =
          count == 1 ? filter_band<T, 1, kMostVectors> : filter_band<T, kMostFilters, 3>;
      kernel(band, weights, conv_.bias ? conv_.bias + filter : nullptr);
      for (int64_t i = 0; i < count; ++i, ++filter) {
        const int64_t offset = image * out.stride(0) + filter * out.stride(1);
        copy_tile(Tile::matrix(out, offset).at(first_row, 0),
                  Tile::of(&sums_[i * sums_stride_], pitch_), rows, width);
      }
      finish_block(conv_.epilogue, out, image,
                   {first_row * width, rows * width, filter - count, count});
    }
  }

 private:
  const PatchConvolution<T>& conv_;
  const int64_t pitch_, depth_, sums_stride_;
  const Scratch<T> sums_, staging_;
};

}  // namespace

template <class T>
void convolve_directly(const ConvolutionTask& task, const T* bias, const Epilogue& epilogue) {
  constexpr int64_t kBandElements = 16384, kOverrun = kPatchOverrun<T>;
  const int64_t channels = task.weight.size(1);
  const int64_t height = task.out.size(2), width = task.out.size(3);
  const int64_t row_elements = channels * width * task.stride[0] * task.stride[1];
  const int64_t bands = ceil_div(height, std::max<int64_t>(kBandElements / row_elements, 8));
  const int64_t band_rows = ceil_div(height, bands);
  const TapPlanes layout(task, band_rows);
  const int64_t depth = layout.offsets.size(), jobs = task.out.size(0) * task.groups * bands;
  const Patches<T> patches{nullptr, layout.channel_elements, layout.offsets, {}};
  const PatchConvolution<T> conv{task.out, task.weight, task.groups, bias, epilogue, patches};

  parallel_tasks(jobs, worker_count(task.out.numel() * depth, kMatmulGrain / 2), [&](auto next) {
    const Scratch<T> planes(channels * layout.channel_elements + kOverrun);
    const GroupFilter<T> filter(conv, layout.pitch, band_rows);
    std::fill_n(planes.data() + channels * layout.channel_elements, kOverrun, 0);
    while (const auto job = next()) {
      const int64_t first_row = *job % bands * band_rows,
                    rows = std::min(band_rows, height - first_row);
      const int64_t group = *job / bands % task.groups, image = *job / bands / task.groups;
      for (int64_t i = 0; i < channels; ++i) {
        layout.fill(Tile::of(&planes[i * layout.channel_elements]), image, group * channels + i,
                    first_row);
      }
      filter(planes.data(), image, group, first_row, rows);
    }
  });
}

template <class T>
void filter_patches(const PatchConvolution<T>& conv, int64_t height, int64_t pitch) {
  const Patches<T>& patches = conv.patches;
  constexpr int64_t kBandPositions = 1024;
  const int64_t band_rows = ceil_div(height, ceil_div(height * pitch, kBandPositions));
  const int64_t bands = ceil_div(height, band_rows), runs = conv.out.size(2) / height;
  const int64_t group_elements = conv.weight.size(1) * patches.channel_elements;
  const int workers = worker_count(conv.out.numel() * patches.offsets.size(), kMatmulGrain / 2);
  parallel_tasks(conv.images * conv.groups * runs * bands, workers, [&](auto next) {
    const GroupFilter<T> filter(conv, pitch, band_rows);
    while (const auto job = next()) {
      const int64_t batch = *job / bands / runs, y = *job % bands * band_rows;
      const int64_t line = *job / bands % runs * height + y;
      filter(patches.planes + batch * group_elements + patches.line_starts[line],
             conv.first_image + batch / conv.groups, batch % conv.groups, line,
             std::min(band_rows, height - y));
    }
  });
}

template void filter_patches(const PatchConvolution<float>&, int64_t, int64_t);
template void filter_patches(const PatchConvolution<double>&, int64_t, int64_t);
template void convolve_directly(const ConvolutionTask&, const float*, const Epilogue&);
template void convolve_directly(const ConvolutionTask&, const double*, const Epilogue&);

}  // namespace rt::cpu::RT_ISA
