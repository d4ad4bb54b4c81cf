// A vector's worth of planes is transposed to channels-last inside the cache, a band at a time.
// Every vector is then full and aligned, whatever the planes' size and the stride.
#include "core/parallel.h"
#include "cpu/caches.h"
#include "cpu/convolution/algorithms.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// Enough independent sums to hide a multiply-add's latency.
constexpr int kPositions = 8;

// A band of the padded input, as [lines][pitch][lanes]. Offsets count elements.
struct BandLayout {
  BandLayout(const ConvolutionTask& task, int lanes) {
    const auto extent = [&](int axis, int64_t outputs) {
      return (outputs - 1) * task.stride[axis] +
             (task.weight.size(2 + axis) - 1) * task.dilation[axis] + 1;
    };
    const int64_t height = task.out.size(2), width = task.out.size(3);
    pitch = std::max(extent(1, width), task.padding[1] + task.input.size(3));
    const int64_t cached_rows = caches().l1_bytes / 2 / (pitch * kVectorBytes * task.stride[0]);
    bands = ceil_div(height, std::max(cached_rows, 3 * extent(0, 1) / task.stride[0] + 1));
    rows = ceil_div(height, bands);
    bands = ceil_div(height, rows);
    lines = extent(0, rows);
    const auto grid = [&](int64_t down, int64_t across, AxisPair step) {
      std::vector<int64_t> offsets;
      for (int64_t y = 0; y < down; ++y) {
        for (int64_t x = 0; x < across; ++x)
          offsets.push_back((y * step[0] * pitch + x * step[1]) * lanes);
      }
      return offsets;
    };
    taps = grid(task.weight.size(2), task.weight.size(3), task.dilation);
    positions = grid(rows, width, task.stride);
    positions.resize(round_up(positions.size(), kPositions));
  }

  int64_t bands, rows, lines, pitch;
  std::vector<int64_t> taps, positions;
};

// `planes` has a row for each position of the image. The band's side borders stay as they are.
template <class T>
void fill_band(T* band, T* spare, const BandLayout& layout, const ConvolutionTask& task,
               const Tile& planes, int64_t lanes, int64_t top) {
  constexpr int kLanes = Vec<T>::kLanes;
  const int64_t width = task.input.size(3), line_length = layout.pitch * kLanes;
  const int64_t first = std::clamp<int64_t>(-top, 0, layout.lines);
  const int64_t end = std::clamp(task.input.size(2) - top, first, layout.lines);
  fill_padded(band, first * line_length, 0);
  fill_padded(band + end * line_length, (layout.lines - end) * line_length, 0);
  const Tile inside = Tile::of(band + task.padding[1] * kLanes, line_length);
  if (width >= 4 * kLanes) {
    for (int64_t line = first; line < end; ++line) {
      copy_tile(Tile::of(inside.at(line, 0).as<T>(), kLanes), planes.at((top + line) * width, 0),
                width, lanes);
    }
  } else if (end > first) {
    // Short lines are transposed end to end.
    copy_tile(Tile::of(spare, kLanes), planes.at((top + first) * width, 0), (end - first) * width,
              lanes);
    copy_tile(inside.at(first, 0), Tile::of(spare, width * kLanes), end - first, width * kLanes);
  }
}

template <class T>
[[gnu::flatten]] void filter_band(T* sums, int64_t count, const T* band, const BandLayout& layout,
                                  const T* weights, Vec<T> bias) {
  using V = Vec<T>;
  for (int64_t first = 0; first < count; first += kPositions) {
    V totals[kPositions];
    const T* origins[kPositions];
    unrolled<kPositions>([&](int i) {
      totals[i] = bias;
      origins[i] = band + layout.positions[first + i];
    });
    const T* tap = weights;
    for (const int64_t offset : layout.taps) {
      const V weight = V::load(tap);
      unrolled<kPositions>(
          [&](int i) { totals[i] = fma(weight, V::load(origins[i] + offset), totals[i]); });
      tap += V::kLanes;
    }
    unrolled<kPositions>([&](int i) { totals[i].store(sums + (first + i) * V::kLanes); });
  }
}

}  // namespace

template <class T>
void convolve_depthwise_planar(const ConvolutionTask& task, const T* bias,
                               const Epilogue& epilogue) {
  constexpr int kLanes = Vec<T>::kLanes;
  const BandLayout layout(task, kLanes);
  const int64_t channels = task.out.size(1), height = task.out.size(2), width = task.out.size(3);
  const int64_t taps = layout.taps.size(), blocks = ceil_div(channels, kLanes);
  const int64_t band_length = layout.lines * layout.pitch * kLanes;
  const int workers = worker_count(task.out.numel() * taps, kMatmulGrain / 2);
  parallel_tasks(task.out.size(0) * blocks * layout.bands, workers, [&](auto next) {
    const Scratch<T> band(band_length), weights(taps * kLanes);
    const Scratch<T> sums(std::max<int64_t>(band_length, layout.positions.size() * kLanes));
    fill_padded(band.data(), band_length, 0);
    fill_padded(weights.data(), taps * kLanes, 0);
    while (const auto job = next()) {
      const int64_t first_row = *job % layout.bands * layout.rows;
      const int64_t channel = *job / layout.bands % blocks * kLanes;
      const int64_t image = *job / layout.bands / blocks;
      const int64_t lanes = std::min<int64_t>(kLanes, channels - channel);
      const int64_t count = std::min(layout.rows, height - first_row) * width;
      const auto planes = [&](const Tensor& tensor) {
        return Tile::of(tensor, image * tensor.stride(0), 1, tensor.stride(1)).at(0, channel);
      };
      fill_band(band.data(), sums.data(), layout, task, planes(task.input), lanes,
                first_row * task.stride[0] - task.padding[0]);
      copy_tile(Tile::of(weights.data(), kLanes), Tile::of(task.weight, channel * taps, 1, taps),
                taps, lanes);
      filter_band<T>(sums.data(), count, band.data(), layout, weights.data(),
                     bias ? Vec<T>::load(bias + channel) : 0);
      copy_tile(planes(task.out).at(first_row * width, 0), Tile::of(sums.data(), kLanes), count,
                lanes);
      finish_block(epilogue, task.out, image, {first_row * width, count, channel, lanes});
    }
  });
}

template void convolve_depthwise_planar(const ConvolutionTask&, const float*, const Epilogue&);
template void convolve_depthwise_planar(const ConvolutionTask&, const double*, const Epilogue&);

}  // namespace rt::cpu::RT_ISA
