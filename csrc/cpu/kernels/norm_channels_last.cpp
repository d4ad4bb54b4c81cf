// Group norm of images whose channels are contiguous. Vectors run across the channels.
#include <numeric>

#include "core/parallel.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/moments.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"

namespace rt::cpu::RT_ISA {
namespace {

// An image is cut into blocks of positions, which stay in the cache for both passes over them.
template <class T>
class GroupNorm {
  using V = Vec<T>;

 public:
  explicit GroupNorm(const NormTask& task)
      : task_(task),
        positions_(task.input.size(1)),
        groups_(task.input.size(2)),
        group_size_(task.input.size(3)),
        channels_(groups_ * group_size_),
        padded_(round_up(channels_, V::kLanes)),
        block_(std::min(positions_, std::clamp<int64_t>(16384 / channels_, 32, 256))),
        blocks_(ceil_div(positions_, block_)),
        moments_(task.input.size(0) * blocks_ * groups_) {}

  void run() const {
    const int64_t jobs = task_.input.size(0) * blocks_;
    const int64_t grain = ceil_div(kElementGrain, block_ * channels_);
    parallel_for(jobs, grain, [&](int64_t begin, int64_t end) { measure(begin, end); });
    parallel_for(jobs, grain, [&](int64_t begin, int64_t end) { rescale(begin, end); });
  }

 private:
  int64_t rows_in(int64_t job) const {
    return std::min(block_, positions_ - job % blocks_ * block_);
  }
  Tile block_of(const Tensor& tensor, int64_t job) const {
    return Tile::of(tensor, 0, channels_, 1)
        .at(job / blocks_ * positions_ + job % blocks_ * block_, 0);
  }

  // The first pass measures from a group's first element, so that equal elements have no variance.
  [[gnu::flatten]] void measure(int64_t begin, int64_t end) const {
    const Scratch<T> staging(block_ * channels_), sums(padded_), centers(padded_);
    fill_padded(centers.data(), channels_, 0);
    for (int64_t job = begin; job < end; ++job) {
      const int64_t rows = rows_in(job);
      const T* const x =
          rows_of(block_of(task_.input, job), rows, channels_, staging.data()).template as<T>();
      Moments* const moments = &moments_[job * groups_];
      const double count = rows * group_size_, share = 1 / count;
      const auto total_of = [&](int64_t group) {
        return std::reduce(&sums[group * group_size_], &sums[(group + 1) * group_size_], 0.0);
      };
      for (int64_t group = 0; group < groups_; ++group) {
        std::fill_n(&centers[group * group_size_], group_size_, x[group * group_size_]);
      }
      fill_padded(sums.data(), channels_, 0);
      fold_columns<ReduceOp::Sum, true>(sums.data(), x, channels_, rows, channels_, centers.data());
      for (int64_t group = 0; group < groups_; ++group) {
        moments[group] = {count, x[group * group_size_] + total_of(group) * share};
        std::fill_n(&centers[group * group_size_], group_size_, moments[group].mean);
      }
      fill_padded(sums.data(), channels_, 0);
      fold_columns<ReduceOp::SquareSum>(sums.data(), x, channels_, rows, channels_, centers.data());
      for (int64_t group = 0; group < groups_; ++group) {
        moments[group].squared_deviations = total_of(group);
      }
    }
  }

  [[gnu::flatten]] void rescale(int64_t begin, int64_t end) const {
    const Scratch<T> staging(block_ * channels_), parameters(4 * padded_);
    T *const weights = parameters.data(), *const biases = weights + padded_;
    T *const means = biases + padded_, *const scales = means + padded_;
    const auto stage = [&](T* values, const Tensor* tensor, T otherwise) {
      if (tensor) return copy_tile(Tile::of(values), Tile::of(*tensor, 0, 0, 1), 1, channels_);
      fill_padded(values, channels_, otherwise);
    };
    stage(weights, task_.weight, 1);
    stage(biases, task_.bias, 0);
    const Scratch<Moments> image(groups_);
    for (int64_t job = begin; job < end; ++job) {
      if (job == begin || job % blocks_ == 0) {
        const Moments* const blocks = &moments_[job / blocks_ * blocks_ * groups_];
        std::copy_n(blocks, groups_, image.data());
        for (int64_t block = 1; block < blocks_; ++block) {
          for (int64_t i = 0; i < groups_; ++i) image[i].merge(blocks[block * groups_ + i]);
        }
        for (int64_t group = 0, channel = 0; group < groups_; ++group) {
          const T mean = image[group].mean, scale = image[group].scale(task_.epsilon);
          for (; channel < (group + 1) * group_size_; ++channel) {
            means[channel] = mean, scales[channel] = scale * weights[channel];
          }
        }
      }
      const int64_t rows = rows_in(job);
      const Tile out = block_of(task_.out, job);
      const T* const x =
          rows_of(block_of(task_.input, job), rows, channels_, staging.data()).template as<T>();
      T* const y = out.has_rows_of<T>() ? out.as<T>() : staging.data();
      const auto normalized = [](V v, V mean, V scale, V bias) {
        return fma(v - mean, scale, bias);
      };
      for (int64_t at = 0, count = channels_; at < rows * count; at += count) {
        map_row(y + at, count, normalized, x + at, means, scales, biases);
      }
      if (y == staging.data()) copy_tile(out, Tile::of(y, channels_), rows, channels_);
    }
  }

  const NormTask& task_;
  const int64_t positions_, groups_, group_size_, channels_, padded_, block_, blocks_;
  const Scratch<Moments> moments_;  // [images][blocks][groups]
};

}  // namespace

void normalize_channels_last(const NormTask& task) {
  with_float_type(task.out.dtype(), [&]<class T> { GroupNorm<T>(task).run(); });
}

}  // namespace rt::cpu::RT_ISA
