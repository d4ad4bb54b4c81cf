#include "core/parallel.h"
#include "cpu/convolution/algorithms.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

// Along one axis, the taps of one output position that fall inside the image.
struct TapRange {
  int64_t first, end, origin;

  TapRange(const ConvolutionTask& task, int axis, int64_t position)
      : origin(position * task.stride[axis] - task.padding[axis]) {
    const int64_t step = task.dilation[axis], room = task.input.size(2 + axis) - origin;
    first = origin < 0 ? ceil_div(-origin, step) : 0;
    end = std::min(task.weight.size(2 + axis), room > 0 ? ceil_div(room, step) : 0);
  }
  bool operator==(const TapRange& other) const { return first == other.first && end == other.end; }
};

// One row of output. `weights` is [taps][padded channels], after a first row of biases.
template <class T>
struct Row {
  using V = Vec<T>;

  const T* image;
  const T* weights;
  T* out;
  int64_t channels, padded, taps_across, row_step, col_step, position_step, row_stride;

  // `Positions` neighbours that share their taps, which share the loads of the weights.
  template <int Positions, int Vectors, class Load>
  void filter(const TapRange& ys, const TapRange& xs, int64_t x, int64_t channel, Load load) const {
    V sums[Positions][Vectors];
    unrolled<Positions * Vectors>([&](int i) {
      sums[i / Vectors][i % Vectors] = V::load(weights + channel + i % Vectors * V::kLanes);
    });
    for (int64_t ky = ys.first; ky < ys.end; ++ky) {
      const int64_t start = ys.origin * row_stride + ky * row_step + xs.origin * channels + channel;
      for (int64_t kx = xs.first; kx < xs.end; ++kx) {
        const T* input = image + (start + kx * col_step);
        const T* tap = weights + (1 + ky * taps_across + kx) * padded + channel;
        unrolled<Vectors>([&](int v) {
          const V weight = V::load(tap + v * V::kLanes);
          unrolled<Positions>([&](int p) {
            sums[p][v] = fma(weight, load(input + p * position_step + v * V::kLanes), sums[p][v]);
          });
        });
      }
    }
    unrolled<Positions * Vectors>([&](int i) {
      sums[i / Vectors][i % Vectors].store(out + (x + i / Vectors) * padded + channel +
                                           i % Vectors * V::kLanes);
    });
  }

  template <int Positions, int Vectors>
  [[gnu::flatten]] void filter_all_channels(const TapRange& ys, const TapRange& xs,
                                            int64_t x) const {
    int64_t c = 0;
    const auto whole = [](const T* at) { return V::load(at); };
    const auto partial = [&](const T* at) { return load_partial(at, channels - c, 0); };
    for (; c + Vectors * V::kLanes <= channels; c += Vectors * V::kLanes) {
      filter<Positions, Vectors>(ys, xs, x, c, whole);
    }
    for (; c + V::kLanes <= channels; c += V::kLanes) filter<Positions, 1>(ys, xs, x, c, whole);
    if (c < channels) filter<Positions, 1>(ys, xs, x, c, partial);
  }
};

}  // namespace

template <class T>
void convolve_depthwise_channels_last(const ConvolutionTask& task, const T* bias,
                                      const Epilogue& epilogue) {
  constexpr int kPositions = 4;
  const int64_t channels = task.input.size(1), padded = round_up(channels, Vec<T>::kLanes);
  const int64_t taps = task.weight.size(2) * task.weight.size(3);
  const int64_t height = task.out.size(2), width = task.out.size(3);
  const Scratch<T> weights((1 + taps) * padded);
  std::fill_n(weights.data(), (1 + taps) * padded, 0);
  if (bias) std::copy_n(bias, channels, weights.data());
  copy_tile(Tile::of(&weights[padded], padded), Tile::of(task.weight, 0, 1, taps), taps, channels);
  std::vector<TapRange> columns;
  for (int64_t x = 0; x < width; ++x) columns.emplace_back(task, 1, x);

  const int64_t row_stride = task.input.size(3) * channels;
  const int64_t grain = ceil_div(kMatmulGrain / 2, channels * taps);
  // Threads share out positions, since a signal or a small image has too few rows.
  parallel_for(task.out.size(0) * height * width, grain, [&](int64_t begin, int64_t end) {
    const Scratch<T> sums(width * padded);
    for (int64_t line = begin / width; line * width < end; ++line) {
      const int64_t first = std::max<int64_t>(begin - line * width, 0);
      const int64_t last = std::min(end - line * width, width);
      const Tile out = Tile::of(task.out, line * width * channels, channels, 1);
      const bool in_place = out.has_rows_of<T>() && padded == channels;
      const Row<T> row{task.input.data<T>() + line / height * task.input.stride(0),
                       weights.data(),
                       in_place ? out.as<T>() : sums.data(),
                       channels,
                       padded,
                       task.weight.size(3),
                       task.dilation[0] * row_stride,
                       task.dilation[1] * channels,
                       task.stride[1] * channels,
                       row_stride};
      const TapRange ys(task, 0, line % height);
      for (int64_t x = first; x < last;) {
        if (x + kPositions <= last && columns[x] == columns[x + kPositions - 1]) {
          row.template filter_all_channels<kPositions, 2>(ys, columns[x], x);
          x += kPositions;
        } else {
          row.template filter_all_channels<1, 4>(ys, columns[x], x);
          ++x;
        }
      }
      if (!in_place)
        copy_tile(out.at(first, 0), Tile::of(&sums[first * padded], padded), last - first,
                  channels);
      finish_block(epilogue, task.out, line / height,
                   {line % height * width + first, last - first, 0, channels});
    }
  });
}

template void convolve_depthwise_channels_last(const ConvolutionTask&, const float*,
                                               const Epilogue&);
template void convolve_depthwise_channels_last(const ConvolutionTask&, const double*,
                                               const Epilogue&);

}  // namespace rt::cpu::RT_ISA
