// The gradients of operations along rows: norms, softmax and cross-entropy.
#include <functional>

#include "common/gradient_tasks.h"
#include "core/parallel.h"
#include "cpu/gradients/arrays.h"
#include "cpu/kernels/fold.h"
#include "cpu/math/math.h"

namespace rt::cpu::RT_ISA {
namespace {

// The statistics are worked out again: the row is in the cache anyway.
template <class T>
[[gnu::flatten]] void norm_rows(const NormBackwardTask& task, int64_t begin, int64_t end,
                                T* weight_share, T* bias_share) {
  using V = Vec<T>;
  constexpr int64_t kBlock = 2048;  // Blocks are added in double, as a long row's sum is.
  const int64_t n = task.out.size(1), padded = round_up(n, V::kLanes);
  const Arrays<T> out(task.out, n), grads(task.grad, n), inputs(task.input, n);
  const Scratch<T> memory(3 * padded);
  T *const weight = memory.data(), *const weight_sums = weight + padded,
           *const bias_sums = weight_sums + padded;
  fill_padded(weight, n, 1);
  if (task.weight) copy_tile(Tile::of(weight), Tile::of(*task.weight, 0, 0, 1), 1, n);
  fill_padded(weight_sums, 2 * padded, 0);

  for (int64_t row = begin; row < end; ++row) {
    const T *const x = inputs.read(row * n, n), *const grad = grads.read(row * n, n);
    const std::pair<T, T> statistics = row_statistics<T>(x, n, task.centered, task.epsilon);
    const V mean = statistics.first, scale = statistics.second;
    double all_along = 0, all_level = 0;
    for (int64_t first = 0; first < n; first += kBlock) {
      V along = 0, level = 0;
      const auto add = [&](int64_t i, V g, V value) {
        const V product = g * ((value - mean) * scale), w = V::load(weight + i);
        along = fma(product, w, along), level = fma(g, w, level);
        if (!weight_share) return;
        (V::load(weight_sums + i) + product).store(weight_sums + i);
        (V::load(bias_sums + i) + g).store(bias_sums + i);
      };
      const int64_t last = std::min(first + kBlock, n);
      int64_t i = first;
      for (; i + V::kLanes <= last; i += V::kLanes) add(i, V::load(grad + i), V::load(x + i));
      if (i < last) add(i, load_partial(grad + i, n - i, 0), load_partial(x + i, n - i, mean));
      all_along += sum_lanes(along), all_level += sum_lanes(level);
    }
    const V along = all_along / n, level = task.centered ? all_level / n : 0;
    const auto slope = [&](V g, V value, V w) {
      return fma(-along, (value - mean) * scale, fma(g, w, -level)) * scale;
    };
    out.write(row * n, n, [&](T* result) { map_row(result, n, slope, grad, x, weight); });
  }
  if (!weight_share) return;
  std::copy_n(weight_sums, n, weight_share);
  std::copy_n(bias_sums, n, bias_share);
}

template <class T>
[[gnu::flatten]] void softmax_row(T* out, const T* grad, const T* y, int64_t n, bool logarithm) {
  using V = Vec<T>;
  if (logarithm) {
    const V total = sum_long_row<ReduceOp::Sum>(grad, n);
    return map_row(out, n, [&](V g, V value) { return fma(-total, exp(value), g); }, grad, y);
  }
  map_row(out, n, std::multiplies(), grad, y);
  const V total = sum_long_row<ReduceOp::Sum>(out, n);
  map_row(out, n, [&](V g, V value) { return value * (g - total); }, grad, y);
}

// The loss of a row is minus the sum of its log-probabilities, each times its class's weight and
// its share of the label.
template <class T>
struct Shares {
  Shares(const Labels& labels, int64_t n)
      : weights(labels.weight ? labels.weight->data<T>() : nullptr),
        own(1 - labels.smoothing),
        each(labels.smoothing / n) {}

  double of_label(int64_t label) const { return weights ? own * weights[label] : own; }

  const T* const weights;
  const double own, each;
};

template <class T>
void score(const CrossEntropyTask& task) {
  const int64_t n = task.log_probabilities.size(1);
  const Shares<T> shares(task.labels, n);
  const int64_t width = shares.each > 0 ? n : 1;
  double* const losses = task.out.data<double>();
  parallel_for(task.out.numel(), ceil_div(kElementGrain, width), [&](int64_t begin, int64_t end) {
    const Arrays<T> rows(task.log_probabilities, width);
    const Scratch<T> weighted(width);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t label = task.labels.classes[row];
      losses[row] = 0;
      if (label == task.labels.ignored) continue;
      losses[row] = -shares.of_label(label) * *rows.read(row * n + label, 1);
      if (shares.each == 0) continue;
      const T* terms = rows.read(row * n, n);
      if (shares.weights) {
        map_row(weighted.data(), n, std::multiplies(), terms, shares.weights);
        terms = weighted.data();
      }
      losses[row] -= shares.each * sum_long_row<ReduceOp::Sum>(terms, n);
    }
  });
}

template <class T>
void differentiate(const CrossEntropyBackwardTask& task) {
  using V = Vec<T>;
  const int64_t n = task.out.size(1);
  const Shares<T> shares(task.labels, n);
  const double all_weights = shares.weights ? sum_long_row<ReduceOp::Sum>(shares.weights, n) : n;
  const auto grad = task.grad.accessor<double, 1>();
  const auto run = [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    const Arrays<T> out(task.out, n), rows(task.log_probabilities, n);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t label = task.labels.classes[row];
      const bool counts = label != task.labels.ignored;
      const double factor = counts ? grad(row) / task.divisor : 0;
      const double own = counts ? factor * shares.of_label(label) : 0;
      const double each = shares.each > 0 ? factor * shares.each : 0;
      const V total = own + each * all_weights, spread = each;
      const T* const y = rows.read(row * n, n);
      out.write(row * n, n, [&](T* result) {
        if (shares.weights) {
          const auto slope = [&](V value, V w) { return fma(exp(value), total, -spread * w); };
          map_row(result, n, slope, y, shares.weights);
        } else {
          map_row(result, n, [&](V value) { return fma(exp(value), total, -spread); }, y);
        }
        if (counts) result[label] -= own;
      });
    }
  };
  parallel_for(task.out.size(0), ceil_div(kElementGrain / 4, n), run);
}

}  // namespace

void VectorKernels::run(const NormBackwardTask& task) const {
  const int64_t rows = task.out.size(0), n = task.out.size(1);
  with_float_type(task.out.dtype(), [&]<class T> {
    if (!task.weight_sums) {
      return parallel_for(rows, ceil_div(kElementGrain, n), [&](int64_t begin, int64_t end) {
        norm_rows<T>(task, begin, end, nullptr, nullptr);
      });
    }
    const int64_t parts = task.weight_sums->size(0);
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        norm_rows<T>(task, rows * part / parts, rows * (part + 1) / parts,
                     task.weight_sums->data<T>() + part * n, task.bias_sums->data<T>() + part * n);
      }
    });
  });
}

void VectorKernels::run(const SoftmaxBackwardTask& task) const {
  const int64_t n = task.out.size(1);
  with_float_type(task.out.dtype(), [&]<class T> {
    parallel_for(task.out.size(0), ceil_div(kElementGrain, n), [&](int64_t begin, int64_t end) {
      const Arrays<T> out(task.out, n), grad(task.grad, n), y(task.result, n);
      for (int64_t at = begin * n; at < end * n; at += n) {
        out.write(at, n, [&](T* result) {
          softmax_row(result, grad.read(at, n), y.read(at, n), n, task.logarithm);
        });
      }
    });
  });
}

void VectorKernels::run(const CrossEntropyTask& task) const {
  with_float_type(task.log_probabilities.dtype(), [&]<class T> { score<T>(task); });
}

void VectorKernels::run(const CrossEntropyBackwardTask& task) const {
  with_float_type(task.out.dtype(), [&]<class T> { differentiate<T>(task); });
}

}  // namespace rt::cpu::RT_ISA
