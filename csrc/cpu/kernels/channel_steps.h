// The two steps that norms over channels are made of: sums over each channel, and an affine map.
#pragma once

#include "core/parallel.h"
#include "cpu/kernels/kernels.h"
#include "cpu/scratch.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA::channel_steps {

// From this many elements of a channel in a row, vectors run along the channel. With fewer they
// run across channels, and each column has constants and sums of its own.
inline constexpr int64_t kLongRun = 32;
// A lane adds up about this many numbers before its sum moves on to float64.
inline constexpr int64_t kMostTerms = 128;

// Whole groups of one sample.
struct Part {
  int64_t offset, rows, row_stride, channels, inner;
  int64_t sample, first_channel, first_statistic, group_size;
  int64_t summed = inner;  // Of a channel's elements in a row.

  // An eighth of the elements, or more. Their mean is within three deviations of the whole's.
  Part first_eighth() const {
    Part part = *this;
    part.rows = ceil_div(rows, 8);
    if (inner >= kLongRun) part.summed = ceil_div(inner * rows, 8 * part.rows);
    return part;
  }

  int64_t width() const { return channels * inner; }
  int64_t groups() const { return channels / group_size; }
  double group_elements() const { return rows * group_size * summed; }
  int workers() const {
    return std::min<int64_t>(rows, worker_count(rows * width(), kElementGrain));
  }
};

// One channel's sums of some factor, and of that times the input's distance from a center.
struct Sums {
  double plain, weighted;
};

// out = (input - center) * scale + shift + grad * grad_scale
template <class T>
struct Map {
  T center, scale, shift, grad_scale;
};

// One of the maps' constants for each column, readable in whole vectors.
template <class T>
struct Columns : Scratch<T> {
  Columns(const Part& part, const Map<T>* maps, T Map<T>::* constant)
      : Scratch<T>(part.width() + Vec<T>::kLanes) {
    for (int64_t c = 0; c < part.channels; ++c) {
      for (int64_t i = 0; i < part.inner; i += Vec<T>::kLanes)
        Vec<T>(maps[c].*constant).store(this->data() + c * part.inner + i);
    }
    Vec<T>(0).store(this->data() + part.width());
  }
};

template <class T>
struct VectorSums {
  using V = Vec<T>;
  V plain = 0, weighted = 0;

  // The factor is the gradient, or without one the distance itself.
  RT_INLINE void add(const T* x, const T* grad, int64_t at, V center, int64_t count = V::kLanes) {
    const bool whole = count >= V::kLanes;
    const V distance = (whole ? V::load(x + at) : load_partial(x + at, count, center)) - center;
    const V factor = !grad   ? distance
                     : whole ? V::load(grad + at)
                             : load_partial(grad + at, count, 0);
    plain = plain + factor;
    weighted = fma(factor, distance, weighted);
  }
};

template <class T>
void sum_along(Sums* sums, const Part& part, const T* x, const T* grad, const Map<T>* maps) {
  constexpr int64_t kLanes = Vec<T>::kLanes, kPiece = kMostTerms * kLanes;
  const int64_t inner = part.inner;
  for (int64_t c = 0; c < part.channels; ++c) {
    const Vec<T> center = maps[c].center;
    VectorSums<T> even, odd;
    int64_t pending = 0;
    for (int64_t row = 0; row < part.rows; ++row) {
      int64_t at = part.offset + row * part.row_stride + c * inner;
      for (const int64_t row_end = at + part.summed; at < row_end;) {
        const int64_t end = std::min(at + kPiece, row_end);
        pending += end - at;
        for (; at + 2 * kLanes <= end; at += 2 * kLanes)
          even.add(x, grad, at, center), odd.add(x, grad, at + kLanes, center);
        if (at < end) even.add(x, grad, at, center, end - at);
        if (at + kLanes < end) odd.add(x, grad, at + kLanes, center, end - at - kLanes);
        at = end;
        if (pending < kPiece && (at < row_end || row + 1 < part.rows)) continue;
        sums[c].plain += sum_lanes(even.plain + odd.plain);
        sums[c].weighted += sum_lanes(even.weighted + odd.weighted);
        even = odd = {}, pending = 0;
      }
    }
  }
}

template <class T>
void sum_across(Sums* sums, const Part& part, const T* x, const T* grad, const Map<T>* maps) {
  using V = Vec<T>;
  constexpr int64_t kRowsAtOnce = 4;
  const int64_t width = part.width(), stride = part.row_stride;
  const int64_t ahead = kRowsAtOnce * ceil_div(256, width) * stride;
  const Columns<T> centers(part, maps, &Map<T>::center);
  const Scratch<T> plain(width + V::kLanes), weighted(width + V::kLanes);
  for (int64_t first = 0; first < part.rows; first += kRowsAtOnce) {
    const int64_t rows = std::min(kRowsAtOnce, part.rows - first);
    for (int64_t col = 0; col < width; col += V::kLanes) {
      const V center = V::load(&centers[col]);
      const int64_t at = part.offset + first * stride + col;
      VectorSums<T> own;
      if (rows == kRowsAtOnce && col + V::kLanes <= width) {
#pragma GCC unroll 4
        for (int64_t row = 0; row < kRowsAtOnce; ++row) {
          own.add(x, grad, at + row * stride, center);
          prefetch(x + at + row * stride + ahead);
          if (grad) prefetch(grad + at + row * stride + ahead);
        }
      } else {
        for (int64_t row = 0; row < rows; ++row)
          own.add(x, grad, at + row * stride, center, width - col);
      }
      if (first % (kRowsAtOnce * kMostTerms) != 0)
        own = {own.plain + V::load(&plain[col]), own.weighted + V::load(&weighted[col])};
      own.plain.store(&plain[col]), own.weighted.store(&weighted[col]);
    }
    if ((first + rows) % (kRowsAtOnce * kMostTerms) != 0 && first + rows < part.rows) continue;
    for (int64_t c = 0, col = 0; c < part.channels; ++c) {
      Sums total = sums[c];
      for (int64_t i = 0; i < part.inner; ++i, ++col)
        total.plain += plain[col], total.weighted += weighted[col];
      sums[c] = total;
    }
  }
}

template <class T, class Constants>
RT_INLINE void map_row(T* out, const T* x, const T* grad, int64_t count, Constants constants) {
  using V = Vec<T>;
  const auto mapped = [&](int64_t at, auto load) __attribute__((always_inline)) {
    const Map<V> map = constants(at);
    const V result = fma(load(x + at) - map.center, map.scale, map.shift);
    return grad ? fma(load(grad + at), map.grad_scale, result) : result;
  };
  if (count < V::kLanes) {
    const auto load = [count](const T* from) { return load_partial(from, count, 0); };
    return store_partial(mapped(0, load), out, count);
  }
  for (int64_t i = 0; i < count; i += V::kLanes) {
    const int64_t at = std::min(i, count - V::kLanes);  // The last overlaps the one before.
    mapped(at, [](const T* from) { return V::load(from); }).store(out + at);
  }
}

template <class T>
void map_rows(T* out, const Part& part, const T* x, const T* grad, const Map<T>* maps) {
  using V = Vec<T>;
  const auto each_row = [&](int64_t first, int64_t count, auto constants) {
    for (int64_t row = 0, at = part.offset + first; row < part.rows; ++row, at += part.row_stride)
      map_row(out + at, x + at, grad ? grad + at : nullptr, count, constants);
  };
  if (part.inner >= kLongRun) {
    for (int64_t c = 0; c < part.channels; ++c) {
      const Map<V> map{maps[c].center, maps[c].scale, maps[c].shift, maps[c].grad_scale};
      each_row(c * part.inner, part.inner, [map](int64_t) { return map; });
    }
    return;
  }
  const Columns<T> center(part, maps, &Map<T>::center), scale(part, maps, &Map<T>::scale),
      shift(part, maps, &Map<T>::shift), grad_scale(part, maps, &Map<T>::grad_scale);
  each_row(0, part.width(), [&](int64_t at) {
    return Map<V>{V::load(&center[at]), V::load(&scale[at]), V::load(&shift[at]),
                  V::load(&grad_scale[at])};
  });
}

// The two steps on a part, and what they pass between them.
template <class T>
class Steps {
 public:
  explicit Steps(const Part& part)
      : sums(part.channels * part.workers()), maps(part.channels), part_(part) {
    std::fill_n(maps.data(), part.channels, Map<T>{});
  }

  void sum(const T* x, const T* grad) const {
    const int64_t channels = part_.channels;
    std::fill_n(sums.data(), workers_ * channels, Sums{});
    run_workers(workers_, [&](int worker) {
      (part_.inner >= kLongRun ? sum_along<T> : sum_across<T>)(&sums[worker * channels],
                                                               share_of(worker), x, grad,
                                                               maps.data());
    });
    for (int worker = 1; worker < workers_; ++worker) {
      const Sums* const own = &sums[worker * channels];
      for (int64_t c = 0; c < channels; ++c)
        sums[c].plain += own[c].plain, sums[c].weighted += own[c].weighted;
    }
  }

  void map(T* out, const T* x, const T* grad) const {
    run_workers(workers_,
                [&](int worker) { map_rows(out, share_of(worker), x, grad, maps.data()); });
  }

  // Over a group's elements, with each channel's sums times its weight, if there are any.
  Sums averages(int64_t group, const T* weights = nullptr) const {
    Sums total{};
    for (int64_t c = group * part_.group_size; c < (group + 1) * part_.group_size; ++c) {
      const double weight = weights ? weights[c] : 1;
      total.plain += weight * sums[c].plain, total.weighted += weight * sums[c].weighted;
    }
    return {total.plain * share_, total.weighted * share_};
  }

  const Scratch<Sums> sums;
  const Scratch<Map<T>> maps;

 private:
  Part share_of(int worker) const {
    Part share = part_;
    const int64_t first = part_.rows * worker / workers_;
    share.offset += first * part_.row_stride;
    share.rows = part_.rows * (worker + 1) / workers_ - first;
    return share;
  }

  const Part part_;
  const int workers_ = part_.workers();
  const double share_ = 1 / part_.group_elements();
};

}  // namespace rt::cpu::RT_ISA::channel_steps
