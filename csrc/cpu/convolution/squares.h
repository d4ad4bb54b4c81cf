// Squares of the image are transformed into points, each point is one packed product over the
// channels, and the results are transformed back. A vector's lanes are always channels.
//
// The transform mixes all of a square's pixels into each of its results, and so their rounding
// errors, infinities and NaNs too. A square in which that would show is computed the direct way.
#pragma once

#include "common/winograd.h"
#include "cpu/fusion/epilogue.h"
#include "cpu/gemm/packed_gemm.h"
#include "cpu/scratch.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {

// How many times the sum of squares of one result's 3x3 window that of the whole square may be.
// Even pixels give up to 4, so a result's rounding error is at most 32 times the usual.
constexpr float kMostEnergyRatio = 4 * 32 * 32;

template <int Outputs>
class Squares {
 public:
  static constexpr int kSide = Outputs + 2, kPoints = kSide * kSide;

  Squares(const PackedConvolutionTask& task, const float* scale, const float* bias)
      : task_(task),
        scale_(scale),
        bias_(bias),
        channels_(task.input.size(1)),
        filters_(task.out.size(1)),
        down_(ceil_div(task.out.size(2), Outputs)),
        across_(ceil_div(task.out.size(3), Outputs)),
        zeros_(std::max(channels_, filters_)) {}

  int64_t count() const { return task_.out.size(0) * down_ * across_; }

  struct Corner {
    int64_t image, y, x;
  };
  Corner corner(int64_t square) const {
    return {square / across_ / down_, square / across_ % down_ * Outputs,
            square % across_ * Outputs};
  }

  // Returns whether the square's pixels are even enough for its points to be used.
  [[gnu::flatten, gnu::noinline]] bool from_input(const Corner& at, float* points,
                                                  int64_t plane) const {
    Pixels pixels;
    find_pixels(at, pixels);
    V energy[3] = {0, 0, 0};  // Enough that no sum waits for the one before.
    for (int64_t c = 0; c < channels_; c += V::kLanes) {
      Line rows[kSide], line;
      for (int y = 0; y < kSide; ++y) {
        unrolled<kSide>([&](int x) { line[x] = V::load(pixels[y][x] + c); });
        unrolled<kSide>([&](int x) { energy[x % 3] = fma(line[x], line[x], energy[x % 3]); });
        line = Winograd<Outputs>::from_input(line);
        unrolled<kSide>([&](int x) { rows[y][x] = line[x]; });
      }
      for (int x = 0; x < kSide; ++x) {
        unrolled<kSide>([&](int y) { line[y] = rows[y][x]; });
        line = Winograd<Outputs>::from_input(line);
        unrolled<kSide>([&](int y) { line[y].store(points + (y * kSide + x) * plane + c); });
      }
    }
    const float least = sum_lanes(energy[0] + energy[1] + energy[2]) / kMostEnergyRatio;
    return std::isfinite(least) &&
           (middle_reaches(at, pixels, least) || windows_reach(at, pixels, least));
  }

  // `plain` is the filters, packed without the transform.
  [[gnu::noinline]] void compute_directly(const Corner& at, const float* plain) const {
    Pixels pixels;
    find_pixels(at, pixels);
    const int64_t line = kSide * channels_, segments[] = {0, line, 2 * line};
    const int height = height_of(at), width = width_of(at);
    const Scratch<float> patch(kSide * line), sums(height * width * filters_);
    for (int i = 0; i < kPoints; ++i) {
      std::copy_n(pixels[i / kSide][i % kSide], channels_, &patch[i * channels_]);
    }
    PackedGemm{.rows = height * width,
               .cols = filters_,
               .a = patch.data(),
               .grid = {channels_, width, line, height},
               .segments = segments,
               .segment_length = 3 * channels_,
               .b = plain,
               .out = sums.data(),
               .out_stride = filters_}
        .run(1);
    const int64_t length = width * filters_;
    const Tensor* const added = task_.epilogue.residual;
    for (int y = 0; y < height; ++y) {
      float* const out = pixel(task_.out, at.image, at.y + y, at.x);
      const float* const residual = added ? pixel(*added, at.image, at.y + y, at.x) : nullptr;
      for (int64_t i = 0; i < length; i += V::kLanes) {
        const V sum =
            fma(V::load(&sums[y * length + i]), scale_at(i % filters_), bias_at(i % filters_));
        (residual ? sum + V::load(residual + i) : sum).store(out + i);
      }
    }
    if (task_.epilogue.activation) activate(at, 0, filters_);
  }

  // to_output applies only a ReLU.
  bool activates_later() const {
    return task_.epilogue.activation && !is_relu(task_.epilogue.activation);
  }

  void activate(const Corner& at, int64_t first_filter, int64_t filters) const {
    for (int y = 0; y < height_of(at); ++y) {
      finish_block({nullptr, nullptr, nullptr, task_.epilogue.activation}, task_.out, at.image,
                   {(at.y + y) * task_.out.size(3) + at.x, width_of(at), first_filter, filters});
    }
  }

  [[gnu::flatten, gnu::noinline]] void to_output(const Corner& at, int64_t first_filter,
                                                 int64_t count, const float* products,
                                                 int64_t plane) const {
    const Epilogue& epilogue = task_.epilogue;
    const int height = height_of(at), width = width_of(at);
    float* const out = pixel(task_.out, at.image, at.y, at.x);
    const float* const residual =
        epilogue.residual ? pixel(*epilogue.residual, at.image, at.y, at.x) : nullptr;
    const int64_t filters = filters_, line_stride = task_.out.size(3) * filters;
    const bool relu = is_relu(epilogue.activation);
    for (int64_t c = first_filter; c < first_filter + count;
         c += V::kLanes, products += V::kLanes) {
      Line rows[Outputs], line;
      for (int x = 0; x < kSide; ++x) {
        unrolled<kSide>([&](int y) { line[y] = V::load(products + (y * kSide + x) * plane); });
        const std::array<V, Outputs> column = Winograd<Outputs>::to_output(line);
        unrolled<Outputs>([&](int y) { rows[y][x] = column[y]; });
      }
      const V scale = scale_at(c), bias = bias_at(c);
      for (int y = 0; y < height; ++y) {
        const std::array<V, Outputs> sums = Winograd<Outputs>::to_output(rows[y]);
        unrolled<Outputs>([&](int x) {
          if (x >= width) return;
          const int64_t offset = y * line_stride + x * filters + c;
          V sum = fma(sums[x], scale, bias);
          if (residual) sum = sum + V::load(residual + offset);
          (relu ? max(V(0), sum) : sum).store(out + offset);
        });
      }
    }
  }

 private:
  using V = Vec<float>;
  using Line = std::array<V, kSide>;
  using Pixels = const float* [kSide][kSide];

  // Null outside the image.
  static float* pixel(const Tensor& images, int64_t image, int64_t y, int64_t x) {
    const Dims &shape = images.shape(), &strides = images.strides();
    if (y < 0 || y >= shape[2] || x < 0 || x >= shape[3]) return nullptr;
    return reinterpret_cast<float*>(images.bytes()) + image * strides[0] + y * strides[2] +
           x * strides[3];
  }

  void find_pixels(const Corner& at, Pixels& pixels) const {
    for (int y = 0; y < kSide; ++y) {
      for (int x = 0; x < kSide; ++x) {
        const float* inside =
            pixel(task_.input, at.image, at.y + y - task_.padding[0], at.x + x - task_.padding[1]);
        pixels[y][x] = inside ? inside : zeros_.data();
      }
    }
  }

  // A square at the edge has fewer results.
  int height_of(const Corner& at) const {
    return std::min<int64_t>(Outputs, task_.out.size(2) - at.y);
  }
  int width_of(const Corner& at) const {
    return std::min<int64_t>(Outputs, task_.out.size(3) - at.x);
  }

  // The sums of squares of some pixels' channels.
  template <size_t Count>
  std::array<float, Count> energies_of(const std::array<const float*, Count>& pixels) const {
    std::array<V, Count> sums;
    sums.fill(0);
    for (int64_t c = 0; c < channels_; c += V::kLanes) {
      unrolled<Count>([&](int i) {
        const V x = V::load(pixels[i] + c);
        sums[i] = fma(x, x, sums[i]);
      });
    }
    std::array<float, Count> energies;
    unrolled<Count>([&](int i) { energies[i] = sum_lanes(sums[i]); });
    return energies;
  }

  // Each window holds one of these middle pixels, so they usually settle it. Only a fourth row or
  // column of windows needs pixels of its own.
  bool middle_reaches(const Corner& at, const Pixels& pixels, float least) const {
    if constexpr (Outputs == 2) return energies_of(std::array{pixels[1][1]})[0] >= least;
    const int y = std::max(height_of(at) - 1, 2), x = std::max(width_of(at) - 1, 2);
    const std::array middle{pixels[2][2], pixels[2][x], pixels[y][2], pixels[y][x]};
    return std::ranges::min(energies_of(middle)) >= least;
  }

  bool windows_reach(const Corner& at, const Pixels& pixels, float least) const {
    const int height = height_of(at), width = width_of(at);
    std::array<float, kSide> rows[kSide];
    for (int y = 0; y < height + 2; ++y) rows[y] = energies_of(std::to_array(pixels[y]));
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x) {
        float window = 0;
        for (int tap = 0; tap < 9; ++tap) window += rows[y + tap / 3][x + tap % 3];
        if (window < least) return false;
      }
    }
    return true;
  }

  V scale_at(int64_t filter) const { return scale_ ? V::load(scale_ + filter) : V(1); }
  V bias_at(int64_t filter) const { return bias_ ? V::load(bias_ + filter) : V(0); }

  const PackedConvolutionTask& task_;
  const float *const scale_, *const bias_;
  const int64_t channels_, filters_, down_, across_;
  const std::vector<float> zeros_;  // A pixel of the padding.
};

}  // namespace rt::cpu::RT_ISA
