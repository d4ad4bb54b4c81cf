// Vectors run across the points to find their pixels, and across the channels to blend those.
#include "cpu/kernels/grid_sample.h"

#include "core/parallel.h"
#include "cpu/kernels/staging.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int64_t kPoints = 128;

// Along one axis, for each point: the pixel before it, and how far the point is towards the next.
template <class T>
struct Neighbours {
  using V = Vec<T>;

  Neighbours(const Grid& grid, const Tile& coordinates, int64_t count, int64_t size) {
    T given[kPoints] = {};
    copy_tile(Tile::of(given), coordinates, 1, count);
    for (int64_t i = 0; i < count; i += V::kLanes) {
      const V shifted = V::load(given + i) + 1;
      V x = grid.align_corners ? shifted * (T(size - 1) / 2) : fma(shifted, T(size) / 2, -0.5);
      require_supported(!any(!(abs(x) < 0x1p30)), "a point of the grid is huge or not finite");
      if (grid.clamps) x = min(max(x, 0), size - 1);
      const V before = floor(x);
      convert<IntegerOf<T>>(before).store(first + i);
      (x - before).store(fraction + i);
    }
  }

  IntegerOf<T> first[kPoints];
  T fraction[kPoints];
};

template <class T>
void sample(const InterpolateTask& task) {
  using V = Vec<T>;
  const Grid& grid = *task.grid;
  const Dims& shape = task.input.shape();
  const int64_t channels = shape[1], height = shape[2], width = shape[3];
  const int64_t points = grid.points.size(1), blocks = ceil_div(points, kPoints);
  const bool is_ready = task.input.stride(1) == 1;
  require_worthwhile(channels >= 8 || shape[0] * points <= 1024, "there are too few channels");
  require_worthwhile(is_ready || height * width <= 12 * points + 1024,
                     "the grid reads few of the pixels");
  const Tensor input =
      is_ready ? task.input : copy_of(task.input, channels_last_strides(shape), dtype_of<T>);
  const int64_t line = input.stride(2), pixel = input.stride(3);
  const int64_t pitch = round_up(channels, V::kLanes);

  const int64_t grain = ceil_div(kElementGrain, std::min(points, kPoints) * pitch);
  parallel_for(shape[0] * blocks, grain, [&](int64_t begin, int64_t end) {
    const Scratch<T> zeros(pitch), results(kPoints * pitch);
    std::fill_n(zeros.data(), pitch, 0);
    for (int64_t job = begin; job < end; ++job) {
      const int64_t image = job / blocks, first = job % blocks * kPoints;
      const int64_t count = std::min(kPoints, points - first);
      const Tile pairs =
          Tile::matrix(grid.points, image * grid.points.stride(0)).at(first, 0).transposed();
      const Neighbours<T> xs(grid, pairs, count, width), ys(grid, pairs.at(1, 0), count, height);
      const T* const pixels = input.data<T>() + image * input.stride(0);
      for (int64_t i = 0; i < count; ++i) {
        const auto corner = [&](int down, int right) {
          const uint64_t y = ys.first[i] + down, x = xs.first[i] + right;
          const bool is_inside = (y < uint64_t(height)) & (x < uint64_t(width));
          return is_inside ? pixels + y * line + x * pixel : zeros.data();
        };
        const T *a = corner(0, 0), *b = corner(0, 1), *c = corner(1, 0), *d = corner(1, 1);
        const T right = xs.fraction[i], down = ys.fraction[i], left = 1 - right, up = 1 - down;
        const auto blend = [&](const auto& load) {
          return load(a) * (up * left) + load(b) * (up * right) + load(c) * (down * left) +
                 load(d) * (down * right);
        };
        for (int64_t k = 0; k < channels; k += V::kLanes) {
          const int64_t rest = channels - k;
          (rest >= V::kLanes ? blend([&](const T* at) { return V::load(at + k); })
                             : blend([&](const T* at) { return load_partial(at + k, rest, 0); }))
              .store(&results[i * pitch + k]);
        }
      }
      copy_tile(Tile::of(task.out, image * channels * points + first, 1, points),
                Tile::of(results.data(), pitch), count, channels);
    }
  });
}

}  // namespace

void sample_grid(const InterpolateTask& task) {
  with_float_type(task.out.dtype(), [&]<class T> { sample<T>(task); });
}

}  // namespace rt::cpu::RT_ISA
