#include "common/reducers.h"
#include "cuda/kernels/fold.cuh"
#include "cuda/kernels/number.cuh"

namespace rt::cuda {
namespace {

template <class T>
RT_DEVICE void store_scaled(T total, const FoldOutput& out, uint32_t offset) {
  total /= static_cast<T>(out.divisor);
  out.memory.store({out.square_root ? std::sqrt(total) : total}, {offset}, 1);
}

template <ReduceOp Op>
struct Plain {
  using Reducer = functors::Reducer<Op>;
  using Total = float;

  static RT_DEVICE float identity() { return Reducer::template identity<float>(); }
  static RT_DEVICE float combine(Float a, Float b) { return Reducer::combine(a, b).value; }
  static RT_DEVICE float add(float total, float x, float, uint32_t) {
    return combine(total, Reducer::map(Float(x), Float(0)));
  }
  static RT_DEVICE void finish(float total, const FoldOutput& out, uint32_t offset) {
    store_scaled(total, out, offset);
  }
};

// With an exponent of its own, no partial product leaves the range, whatever the order.
struct ScaledProduct {
  struct Total {
    double fraction;
    int64_t exponent;
  };

  static RT_DEVICE Total identity() { return {1, 0}; }
  static RT_DEVICE Total add(Total total, float x, float, uint32_t) {
    return combine(total, {x, 0});
  }
  static RT_DEVICE Total combine(Total a, Total b) {
    int exponent = 0;
    const double fraction = std::frexp(a.fraction * b.fraction, &exponent);
    return {fraction, a.exponent + b.exponent + exponent};
  }
  static RT_DEVICE void finish(Total total, const FoldOutput& out, uint32_t offset) {
    constexpr int kFar = 1000;  // Outside a float's range, and inside a double's.
    const int exponent = total.exponent < -kFar  ? -kFar
                         : total.exponent > kFar ? kFar
                                                 : int(total.exponent);
    store_scaled(std::ldexp(total.fraction, exponent), out, offset);
  }
};

template <bool Largest>
struct Extreme {
  struct Total {
    float value;
    uint32_t position;
  };

  static RT_DEVICE bool beats(float a, float b) { return b == b && !(Largest ? a <= b : a >= b); }
  // If nothing beats it, the whole line has this value.
  static RT_DEVICE Total identity() { return {Largest ? -INFINITY : INFINITY, 0}; }
  static RT_DEVICE Total add(Total best, float x, float, uint32_t position) {
    return beats(x, best.value) ? Total{x, position} : best;
  }
  static RT_DEVICE Total combine(Total a, Total b) {
    return (a.position < b.position ? !beats(b.value, a.value) : beats(a.value, b.value)) ? a : b;
  }
  static RT_DEVICE void finish(Total best, const FoldOutput& out, uint32_t offset) {
    out.memory.store({best.value}, {offset}, 1);
    out.indices[offset] = best.position;
  }
};

// Moments about the line's first element. No element is more than sqrt(n) deviations from the mean,
// so the final subtraction cancels at most 31 of a double's 53 bits, and usually one or two.
struct Deviations {
  struct Total {
    double sum, squares;
  };

  static RT_DEVICE Total identity() { return {0, 0}; }
  static RT_DEVICE Total add(Total total, float x, float first, uint32_t) {
    const double distance = double{x} - first;
    return {total.sum + distance, std::fma(distance, distance, total.squares)};
  }
  static RT_DEVICE Total combine(Total a, Total b) {
    return {a.sum + b.sum, a.squares + b.squares};
  }
  static RT_DEVICE void finish(Total total, const FoldOutput& out, uint32_t offset) {
    store_scaled(total.squares - total.sum * (total.sum / out.length), out, offset);
  }
};

template <class F, class T>
void reduce(const ReduceTask& task) {
  fold<F, T>(task.input, task.out.shape(),
             {.memory = Untyped::of(task.out),
              .divisor = task.divisor,
              .square_root = task.square_root,
              .length = uint32_t(task.input.numel() / task.out.numel())});
}

// `all`, `any`, and the count in a norm of order 0.
void reduce_bools(const ReduceTask& task) {
  using enum ReduceOp;
  if (task.op == Min) return reduce<Plain<Min>, bool>(task);
  if (task.op == Max) return reduce<Plain<Max>, bool>(task);
  require_supported(task.op == Sum && task.compute == DType::Float32,
                    "no CUDA kernel for this dtype");
  reduce<Plain<Sum>, bool>(task);
}

template <class T>
void reduce_floats(const ReduceTask& task) {
  using enum ReduceOp;
  require_supported(task.compute == DType::Float32 && !task.center,
                    "no CUDA kernel for this dtype");
  switch (task.op) {
    case Sum: return reduce<Plain<Sum>, T>(task);
    case Product: return reduce<ScaledProduct, T>(task);
    case Min: return reduce<Plain<Min>, T>(task);
    case Max: return reduce<Plain<Max>, T>(task);
    case AbsSum: return reduce<Plain<AbsSum>, T>(task);
    case AbsMax: return reduce<Plain<AbsMax>, T>(task);
    case SquareSum: return reduce<Plain<SquareSum>, T>(task);
  }
}

}  // namespace

void GpuKernels::run(const ReduceTask& task) const {
  if (task.input.dtype() == DType::Bool) return reduce_bools(task);
  with_float_type(task.input.dtype(), [&]<class T> { reduce_floats<T>(task); });
}

void GpuKernels::find_extremes(ReduceOp op, const Tensor& values, const Tensor& indices,
                               const Tensor& input) const {
  const Dims shape{input.size(0), 1, input.size(2)};
  const FoldOutput out{.memory = Untyped::of(values), .indices = indices.data<int64_t>()};
  with_float_type(input.dtype(), [&]<class T> {
    op == ReduceOp::Max ? fold<Extreme<true>, T>(input, shape, out)
                        : fold<Extreme<false>, T>(input, shape, out);
  });
}

void GpuKernels::sum_squared_deviations(const ReduceTask& task) const {
  with_float_type(task.input.dtype(), [&]<class T> { reduce<Deviations, T>(task); });
}

}  // namespace rt::cuda
