// The inner loops of reductions, on arrays of one type.
#pragma once

#include <cmath>

#include "common/reducers.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {

// What a reduction combines: a `Centered` one first subtracts the center.
template <ReduceOp Op, bool Centered, class V>
RT_INLINE V term_of(V x, V center) {
  return functors::Reducer<Op>::map(Centered ? x - center : x, V(0));
}

// Reduces x[0, count) to one value.
template <ReduceOp Op, bool Centered = Op == ReduceOp::SquareSum, class T>
RT_INLINE T fold_row(const T* x, int64_t count, T center = 0) {
  using V = Vec<T>;
  using Reducer = functors::Reducer<Op>;
  constexpr int kLanes = V::kLanes, kChains = 4;
  const V identity = Reducer::template identity<T>();
  const auto mapped = [&](int64_t i) { return term_of<Op, Centered>(V::load(x + i), V(center)); };

  V total = identity;
  int64_t i = 0;
  if (count >= kChains * kLanes) {
    V a = identity, b = identity, c = identity;
    for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
      a = Reducer::combine(a, mapped(i));
      b = Reducer::combine(b, mapped(i + kLanes));
      c = Reducer::combine(c, mapped(i + 2 * kLanes));
      total = Reducer::combine(total, mapped(i + 3 * kLanes));
    }
    total = Reducer::combine(Reducer::combine(a, b), Reducer::combine(c, total));
  }
  for (; i + kLanes <= count; i += kLanes) total = Reducer::combine(total, mapped(i));
  if (i < count) {
    const V rest = load_partial(x + i, count - i, Centered ? V(center) : identity);
    total = Reducer::combine(total, term_of<Op, Centered>(rest, V(center)));
  }
  return fold_lanes(total, [](V a, V b) { return Reducer::combine(a, b); });
}

// The same for the sums of a row of any length, which stay accurate by adding blocks in double.
template <ReduceOp Op, bool Centered = Op == ReduceOp::SquareSum, class T>
RT_INLINE double sum_long_row(const T* x, int64_t count, T center = 0) {
  constexpr int64_t kBlock = 2048;
  double total = 0;
  for (int64_t i = 0; i < count; i += kBlock) {
    total += fold_row<Op, Centered>(x + i, std::min(kBlock, count - i), center);
  }
  return total;
}

// Huge terms that cancel can overflow in one order and not in another. Times this, they never do.
inline constexpr double kHeadroom = 0x1p-40;

// The sum of a row over a divisor.
template <class T>
RT_INLINE T divided_sum(const T* x, int64_t count, double divisor) {
  double total = sum_long_row<ReduceOp::Sum>(x, count);
  if (std::isfinite(total)) [[likely]] {
    return total / divisor;
  }
  total = 0;
  for (int64_t i = 0; i < count; ++i) total += x[i] * kHeadroom;
  return total / divisor / kHeadroom;
}

// For a row of nearly equal elements. Measured from one of them, the sum neither overflows nor has
// a rounding error that would pass for variance.
template <class T>
[[gnu::noinline]] std::pair<T, double> moments_of_level_row(const T* x, int64_t count) {
  const T mean = x[0] + sum_long_row<ReduceOp::Sum, true>(x, count, x[0]) / count;
  return {mean, sum_long_row<ReduceOp::SquareSum>(x, count, mean)};
}

// The mean, or 0 unless `centered`, and the sum of squared deviations from it. Two passes: the row
// is in the cache, and a large mean cannot cancel the variance away.
template <class T>
RT_INLINE std::pair<T, double> row_moments(const T* x, int64_t count, bool centered) {
  const T mean = centered ? sum_long_row<ReduceOp::Sum>(x, count) / count : 0;
  const double squares = sum_long_row<ReduceOp::SquareSum>(x, count, mean);
  const bool is_spread = squares >= 1e-6 * mean * mean * count && std::isfinite(squares);
  if (centered && !is_spread) [[unlikely]] {
    return moments_of_level_row(x, count);
  }
  return {mean, squares};
}

// A norm subtracts the first from the row, and multiplies by the second.
template <class T>
RT_INLINE std::pair<T, T> row_statistics(const T* x, int64_t count, bool centered, T epsilon) {
  const auto [mean, squares] = row_moments(x, count, centered);
  return {mean, 1 / std::sqrt(T(squares / count) + epsilon)};
}

// Combines every row of x into totals[0, cols). `totals` and `centers`, which may be null, are
// padded to whole vectors.
template <ReduceOp Op, bool Centered = Op == ReduceOp::SquareSum, class T>
RT_INLINE void fold_columns(T* totals, const T* x, int64_t row_stride, int64_t rows, int64_t cols,
                            const T* centers = nullptr) {
  using V = Vec<T>;
  using Reducer = functors::Reducer<Op>;
  const auto fold = [&](int64_t col, auto vectors, auto load) __attribute__((always_inline)) {
    constexpr int kVectors = decltype(vectors)::value;
    V center[kVectors], total[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      center[v] = Centered && centers ? V::load(centers + col + v * V::kLanes) : V(0);
      total[v] = V::load(totals + col + v * V::kLanes);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const T* at = x + row * row_stride + col;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        if (kVectors > 1 && v * kVectorBytes % 64 == 0)
          prefetch(at + rows * row_stride + v * V::kLanes);
        total[v] =
            Reducer::combine(total[v], term_of<Op, Centered>(load(at + v * V::kLanes), center[v]));
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) total[v].store(totals + col + v * V::kLanes);
  };
  constexpr std::integral_constant<int, 1> one;
  int64_t col = 0;
  for (; col + 4 * V::kLanes <= cols; col += 4 * V::kLanes)
    fold(col, std::integral_constant<int, 4>{}, V::load);
  for (; col + V::kLanes <= cols; col += V::kLanes) fold(col, one, V::load);
  if (col < cols) fold(col, one, [&](const T* at) { return load_partial(at, cols - col, 0); });
}

// out[i] = function(x[i], more[i]...), a vector at a time. `out` may be one of the inputs.
template <class T, class Function, class... More>
inline void map_row(T* out, int64_t count, Function function, const T* x, const More*... more) {
  using V = Vec<T>;
  int64_t i = 0;
  for (; i + V::kLanes <= count; i += V::kLanes) {
    function(V::load(x + i), V::load(more + i)...).store(out + i);
  }
  if (const int rest = count - i) {
    const V last = function(load_partial(x + i, rest, 0), load_partial(more + i, rest, 0)...);
    store_partial(last, out + i, rest);
  }
}

// Fills whole vectors, to cover at least `count` elements.
template <class T>
RT_INLINE void fill_padded(T* x, int64_t count, std::type_identity_t<Vec<T>> value) {
  for (int64_t i = 0; i < count; i += Vec<T>::kLanes) value.store(x + i);
}

}  // namespace rt::cpu::RT_ISA
