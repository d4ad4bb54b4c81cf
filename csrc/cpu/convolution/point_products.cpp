// For small images, transformed filters are used so few times that they must not leave the cache.
#include "cpu/blocking.h"
#include "cpu/caches.h"
#include "cpu/convolution/filters.h"
#include "cpu/convolution/winograd.h"
#include "cpu/gemm/pack.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

using V = Vec<float>;

constexpr int64_t kPanel = kPanelCols<float>, kBlockFilters = std::max<int64_t>(kPanel, 32);
constexpr int kLineFloats = 16;

// Some channels of some filters.
struct Block {
  int64_t first_filter, filters, first_channel, channels;
};

template <int Outputs>
class Multiplier {
  static constexpr int kSide = Outputs + 2, kPoints = kSide * kSide;

 public:
  explicit Multiplier(const PointProducts& task)
      : task_(task),
        end_filter_(task.first_filter + task.filters),
        channels_(task.weight.size(1)),
        weights_(task.weight.data<float>()),
        by_taps_(task.weight.stride(1) == 1),
        depth_(even_piece(channels_, most_depth(), kPrefetchSpacing)),
        // An odd number of cache lines apart, the points fall into different sets.
        point_stride_(depth_ * kBlockFilters + kLineFloats),
        products_stride_(task.squares * kBlockFilters + kLineFloats),
        transformed_(kPoints * point_stride_),
        products_(kPoints * products_stride_) {}

  FilterTraits run() {
    for (Block block = block_at(task_.first_filter, 0); block.filters > 0;) {
      const int64_t filter = block.first_filter, end = block.first_channel + block.channels;
      const Block next =
          end < channels_ ? block_at(filter, end) : block_at(filter + kBlockFilters, 0);
      transform(block);
      multiply(block, next);
      if (end == channels_) task_.finish(filter, block.filters, products_.data(), products_stride_);
      block = next;
    }
    return traits_;
  }

 private:
  static int64_t most_depth() {
    return std::max<int64_t>(caches().l2_bytes / 4 / (kPoints * kBlockFilters * sizeof(float)), 32);
  }

  Block block_at(int64_t filter, int64_t channel) const {
    return {filter, std::min(kBlockFilters, end_filter_ - filter), channel,
            std::min(depth_, channels_ - channel)};
  }

  // So many channels of a filter are nine runs of that length, in either memory format.
  const float* run_of(int64_t filter, int64_t channel, int64_t channels, int run) const {
    return weights_ + filter * 9 * channels_ +
           (by_taps_ ? run * channels_ + channel : 9 * channel + run * channels);
  }

  // Each point gets a matrix as gemm/pack.h describes.
  [[gnu::flatten, gnu::noinline]] void transform(const Block& block) {
    const int channel_step = by_taps_ ? 1 : 9, tap_step = by_taps_ ? V::kLanes : 1;
    const int64_t point_stride = point_stride_;
    for (int64_t col = 0; col < block.filters; col += V::kLanes) {
      const int64_t panel = col / kPanel * kPanel, width = std::min(kPanel, block.filters - panel);
      float* target = transformed_.data() + panel * block.channels + col - panel;
      for (int64_t first = 0; first < block.channels; first += V::kLanes) {
        V taps[9 * V::kLanes], energy[3] = {0, 0, 0};
#pragma GCC unroll 1
        for (int run = 0; run < 9; ++run) {
          for_each_column(
              run_of(block.first_filter + col, block.first_channel + first, V::kLanes, run),
              9 * channels_, [&](int i, V column) { taps[run * V::kLanes + i] = column; });
        }
        for (int i = 0; !traits_.has_fractions && i < 9 * V::kLanes; ++i)
          traits_.has_fractions = any(rint(taps[i]) != taps[i]);
#pragma GCC unroll 1
        for (int c = 0; c < V::kLanes; ++c, target += width) {
          std::array<V, kSide> columns[3];
          unrolled<3>([&](int x) {
            const V* const top = taps + c * channel_step + x * tap_step;
            const V column[] = {top[0], top[3 * tap_step], top[6 * tap_step]};
            unrolled<3>([&](int y) { energy[y] = fma(column[y], column[y], energy[y]); });
            columns[x] = transform_taps<Outputs>(column[0], column[1], column[2]);
          });
          float* point = target;
          unrolled<kSide>([&](int y) {
            const auto row = transform_taps<Outputs>(columns[0][y], columns[1][y], columns[2][y]);
            unrolled<kSide>(
                [&](int x) { row[x].store(point), point = opaque(point + point_stride); });
          });
        }
        constexpr float kMostEnergy = kLargestWinogradTap * kLargestWinogradTap;
        if (any(!(energy[0] + energy[1] + energy[2] < kMostEnergy))) traits_.is_tame = false;
      }
    }
  }

  // The tiles share the prefetching of the `next` filters.
  void multiply(const Block& block, const Block& next) const {
    const int64_t squares = task_.squares;
    const int64_t tiles = ceil_div(squares, kTileRows), tiles_per_run = kPoints * tiles / 9;
    const int64_t share = ceil_div(std::max<int64_t>(next.filters, 0), tiles_per_run);
    const int64_t low = squares / tiles, high_tiles = squares % tiles;
    int64_t fetched = 0;
    int run = 0;
    for (int point = 0; point < kPoints; ++point) {
      const float* a = task_.points + point * task_.plane + block.first_channel;
      float* c = &products_[point * products_stride_];
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int rows = low + (tile < high_tiles);
        Prefetch ahead;
        if (share > 0 && run < 9) {
          const float* first =
              run_of(next.first_filter + fetched, next.first_channel, next.channels, run);
          ahead = {reinterpret_cast<const std::byte*>(first),
                   int64_t(9 * channels_ * sizeof(float)),
                   int(std::min(share, next.filters - fetched)), kPrefetchSpacing * sizeof(float)};
          if ((fetched += ahead.rows) == next.filters) fetched = 0, ++run;
        }
        const int64_t step =
            tile + 1 < tiles ? rows * channels_ : task_.plane - (squares - rows) * channels_;
        prefetch_rows(a + step, channels_, block.channels);
        const Addend<float> sums{block.first_channel > 0 ? c : nullptr, block.filters};
        multiply_strip<float>({a, channels_, &transformed_[point * point_stride_], block.channels,
                               block.channels, c, block.filters, sums, ahead},
                              rows, block.filters);
        a += rows * channels_, c += rows * block.filters;
      }
    }
  }

  static void prefetch_rows(const float* first, int64_t stride, int64_t length) {
    for (int64_t i = 0; i < length; i += kLineFloats)
      unrolled<kTileRows>([&](int row) { prefetch(first + row * stride + i); });
  }

  const PointProducts& task_;
  const int64_t end_filter_, channels_;
  const float* const weights_;
  const bool by_taps_;  // Whether the filters are channels-last.
  const int64_t depth_, point_stride_, products_stride_;
  const Scratch<float> transformed_, products_;
  FilterTraits traits_;
};

}  // namespace

template <int Outputs>
FilterTraits multiply_points(const PointProducts& task) {
  return Multiplier<Outputs>(task).run();
}

template FilterTraits multiply_points<2>(const PointProducts&);
template FilterTraits multiply_points<4>(const PointProducts&);

}  // namespace rt::cpu::RT_ISA
