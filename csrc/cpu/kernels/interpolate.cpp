// Interpolation is separable: each line of the input is stretched to the output's width once, and
// a line of the output blends a few of those.
#include "common/image_tasks.h"
#include "core/parallel.h"
#include "cpu/kernels/grid_sample.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/permute.h"

namespace rt::cpu::RT_ISA {
namespace {

// How many vectors of a line one vector of outputs may be picked from. Narrow ones are not worth
// it.
template <class T>
constexpr int kMostSources = Vec<T>::kLanes >= 8 ? 4 : 1;

// Resamples lines along their width. It writes up to a vector past their ends, and reads up to
// kMostSources.
template <class T>
class Stretcher {
  using V = Vec<T>;
  using Lane = IntegerOf<T>;
  static constexpr int kLanes = V::kLanes;

 public:
  explicit Stretcher(const InterpolateTask& task)
      : taps_(task.taps[2]),
        width_(task.out.size(3)),
        channels_(task.out.size(4)),
        weights_(taps_.weights.begin(), taps_.weights.end()) {
    if (channels_ == 1 && !plan_permutations()) starts_.clear();
  }

  void operator()(T* out, const T* line) const {
    switch (taps_.count) {
      case 1: return stretch<1>(out, line);
      case 2: return stretch<2>(out, line);
      default: return stretch<4>(out, line);
    }
  }

 private:
  // Unless the line shrinks much, what a vector of outputs reads for one tap lies close together.
  bool plan_permutations() {
    const int64_t count = taps_.count, vectors = ceil_div(width_, kLanes) * count;
    starts_.resize(vectors);
    lanes_.resize(vectors * kLanes);
    lane_weights_.resize(vectors * kLanes);
    for (int64_t vector = 0; vector < vectors; ++vector) {
      const int64_t first = vector / count * kLanes, tap = vector % count;
      starts_[vector] = taps_.indices[first * count + tap];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t at = std::min(first + lane, width_ - 1) * count + tap;
        const int64_t distance = taps_.indices[at] - starts_[vector];
        if (distance < 0 || distance >= kMostSources<T> * kLanes) return false;
        sources_ = std::max<int>(sources_, distance / kLanes + 1);
        lanes_[vector * kLanes + lane] = distance;
        lane_weights_[vector * kLanes + lane] = weights_[at];
      }
    }
    return true;
  }

  template <int Count, class Value, class Weight>
  static V weighted_sum(const Value& value, const Weight& weight) {
    V sum = Count == 1 ? value(0) : value(0) * weight(0);
    unrolled<Count - 1>([&](int i) { sum = fma(value(i + 1), weight(i + 1), sum); });
    return sum;
  }

  template <int Count>
  [[gnu::flatten]] void stretch(T* out, const T* line) const {
    const int64_t width = width_, channels = channels_;
    const int64_t* indices = taps_.indices.data();
    const T* weights = weights_.data();
    if (!starts_.empty()) {
      const int64_t* starts = starts_.data();
      const int sources = sources_;
      const Lane* lanes = lanes_.data();
      const T* factors = lane_weights_.data();
      for (int64_t x = 0; x < width; x += kLanes, starts += Count) {
        const auto value = [&](int i) {
          const auto wanted = Vec<Lane>::load(lanes + x * Count + i * kLanes);
          V picked = permute_lanes(V::load(line + starts[i]), wanted);
          for (int at = kLanes; at < sources * kLanes; at += kLanes) {
            picked =
                select(wanted >= at, permute_lanes(V::load(line + starts[i] + at), wanted), picked);
          }
          return picked;
        };
        weighted_sum<Count>(value, [&](int i) {
          return V::load(factors + x * Count + i * kLanes);
        }).store(out + x);
      }
    } else if (channels == 1) {
      for (int64_t x = 0; x < width; ++x, indices += Count, weights += Count) {
        T sum = line[indices[0]] * weights[0];
        unrolled<Count - 1>([&](int i) { sum += line[indices[i + 1]] * weights[i + 1]; });
        out[x] = sum;
      }
    } else {
      for (int64_t x = 0; x < width; ++x, indices += Count, weights += Count, out += channels) {
        const T* pixels[Count];
        V factors[Count];
        unrolled<Count>([&](int i) {
          pixels[i] = line + indices[i] * channels;
          factors[i] = weights[i];
        });
        for (int64_t c = 0; c < channels; c += kLanes) {
          weighted_sum<Count>([&](int i) { return V::load(pixels[i] + c); },
                              [&](int i) { return factors[i]; })
              .store(out + c);
        }
      }
    }
  }

  const Taps& taps_;
  const int64_t width_, channels_;
  const std::vector<T> weights_;
  // For each vector of outputs and each tap: where to load, and what to do with the lanes.
  std::vector<int64_t> starts_;
  std::vector<Lane> lanes_;
  std::vector<T> lane_weights_;
  int sources_ = 1;
};

// Writes whole vectors.
template <class T, int Count>
[[gnu::flatten]] void blend(T* out, int64_t length, const T* const* lines, const T* weights) {
  using V = Vec<T>;
  const T* x[Count];
  V factors[Count];
  unrolled<Count>([&](int i) { x[i] = lines[i], factors[i] = weights[i]; });
  for (int64_t at = 0; at < length; at += V::kLanes) {
    V sum = Count == 1 ? V::load(x[0] + at) : V::load(x[0] + at) * factors[0];
    unrolled<Count - 1>([&](int i) { sum = fma(V::load(x[i + 1] + at), factors[i + 1], sum); });
    sum.store(out + at);
  }
}

template <class T>
void interpolate(const InterpolateTask& task) {
  constexpr int kLanes = Vec<T>::kLanes, kMostLines = 4, kOverrun = kMostSources<T> * kLanes;
  const Taps &zs = task.taps[0], &ys = task.taps[1];
  const int count = zs.count * ys.count;
  require_supported(count <= kMostLines, "too many lines are blended");
  const auto blend_lines = count == 1 ? blend<T, 1> : count == 2 ? blend<T, 2> : blend<T, 4>;
  const Stretcher<T> stretch(task);
  const Dims &in = task.input.shape(), &out = task.out.shape();
  const int64_t in_length = in[3] * in[4], length = out[3] * out[4];
  const int64_t pitch = round_up(length, kLanes) + kLanes, in_elements = in.product();
  const Tile source = Tile::of(task.input, 0, in_length, 1);
  const Tile target = Tile::of(task.out, 0, length, 1);
  const bool is_wide = target.has_rows_of<T>();

  const int64_t grain = ceil_div(kElementGrain, std::max<int64_t>(length, 64));
  parallel_for(out[0] * out[1] * out[2], grain, [&](int64_t begin, int64_t end) {
    const Scratch<T> kept(count * pitch), staging(in_length + kOverrun), result(pitch);
    for (int i = 1; i <= count; ++i)
      std::fill(&kept[(i - 1) * pitch + length], &kept[i * pitch], 0);
    std::fill_n(staging.data() + in_length, kOverrun, 0);
    int64_t held[kMostLines] = {-1, -1, -1, -1};
    const auto stretch_into = [&](T* to, int64_t line) {
      const bool in_place = is_wide && (line + 1) * in_length + kOverrun <= in_elements;
      if (!in_place) copy_tile(Tile::of(staging.data()), source.at(line, 0), 1, in_length);
      stretch(to, in_place ? source.as<T>() + line * in_length : staging.data());
    };
    const auto stretched = [&](int slot, int64_t line) {
      if (std::exchange(held[slot], line) != line) stretch_into(&kept[slot * pitch], line);
      return &kept[slot * pitch];
    };

    int64_t y = begin % out[2], z = begin / out[2] % out[1], volume = begin / out[2] / out[1];
    for (int64_t row = begin; row < end; ++row) {
      // A vector may run over into this thread's later lines.
      const bool in_place = is_wide && (end - row) * length >= pitch;
      T* const to = in_place ? target.as<T>() + row * length : result.data();
      if (count == 1 && out[4] >= kLanes) {  // Whole pixels are copied as fast as a kept line.
        stretch_into(to, (volume * in[1] + zs.indices[z]) * in[2] + ys.indices[y]);
      } else {
        const T* lines[kMostLines];
        T weights[kMostLines];
        for (int i = 0, slots = 0; i < zs.count; ++i, slots += ys.count) {
          const int64_t slice = volume * in[1] + zs.indices[z * zs.count + i];
          for (int j = 0; j < ys.count; ++j) {
            // Neighbouring lines never share a slot.
            const int64_t line = ys.indices[y * ys.count + j];
            lines[slots + j] = stretched(slots + (line & (ys.count - 1)), slice * in[2] + line);
            weights[slots + j] = zs.weights[z * zs.count + i] * ys.weights[y * ys.count + j];
          }
        }
        blend_lines(to, length, lines, weights);
      }
      if (!in_place) copy_tile(target.at(row, 0), Tile::of(to), 1, length);
      if (++y < out[2]) continue;
      y = 0;
      if (++z == out[1]) z = 0, ++volume;
    }
  });
}

}  // namespace

void VectorKernels::run(const InterpolateTask& task) const {
  if (task.grid) return sample_grid(task);
  with_float_type(task.out.dtype(), [&]<class T> { interpolate<T>(task); });
}

}  // namespace rt::cpu::RT_ISA
