#include "common/gradient_tasks.h"
#include "core/parallel.h"
#include "cpu/gradients/arrays.h"
#include "cpu/kernels/fold.h"
#include "cpu/math/math.h"

namespace rt::cpu::RT_ISA {
namespace {

template <class T>
[[gnu::flatten]] void multiply_by_slopes(Activation activation, T* out, const T* grad,
                                         const T* saved, int64_t count, T parameter) {
  using V = Vec<T>;
  const auto map = [&](auto function) { map_row(out, count, function, grad, saved); };
  switch (activation) {
    using enum Activation;
    case Relu: return map([](V g, V y) { return select(y <= 0, V(0), g); });
    case Sigmoid: return map([](V g, V y) { return g * (1 - y) * y; });
    case Tanh: return map([](V g, V y) { return g * fma(-y, y, 1); });
    case LeakyRelu: return map([&](V g, V x) { return select(x > 0, g, g * parameter); });
    case Elu: return map([&](V g, V x) { return select(x > 0, g, g * parameter * exp(x)); });
    case Gelu:
      return map([](V g, V x) {
        constexpr T kPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
        return g * fma(x, exp(x * x * -0.5) * kPeak, normal_cdf(x));
      });
    case GeluTanh:
      // It is x * sigmoid(u), for u = kScale * (x + kCubic * x^3).
      return map([](V g, V x) {
        constexpr double kScale = 2 * 0.7978845608028654, kCubic = 0.044715;
        const V s = 1 / (1 + exp(x * fma(x * x, -kScale * kCubic, -kScale)));
        return g * fma(x * s * (1 - s), fma(x * x, 3 * kScale * kCubic, kScale), s);
      });
    case Silu:
      return map([](V g, V x) {
        const V s = 1 / (1 + exp(-x));
        return g * s * fma(x, 1 - s, 1);
      });
    case Mish:
      // The tanh of the softplus is t, as in the forward functor.
      return map([](V g, V x) {
        const V e = exp(min(V(20), x)), n = e * (e + 2), t = n / (n + 2);
        return g * fma(x * (e / (1 + e)), fma(-t, t, 1), t);
      });
    case HardSwish:
      return map(
          [](V g, V x) { return select(x <= -3, V(0), select(x >= 3, g, g * (x / 3 + 0.5))); });
    case Dropout: return map([&](V g, V kept) { return g * (kept * parameter); });
  }
}

}  // namespace

void VectorKernels::run(const ActivationBackwardTask& task) const {
  constexpr int64_t kRun = 2048;  // Converted copies stay in the L1 cache.
  const int64_t size = task.out.numel();
  with_float_type(task.out.dtype(), [&]<class T> {
    parallel_for(ceil_div(size, kRun), kElementGrain / kRun, [&](int64_t begin, int64_t end) {
      const Arrays<T> out(task.out, kRun), grad(task.grad, kRun), saved(task.saved, kRun);
      for (int64_t first = begin * kRun; first < end * kRun; first += kRun) {
        const int64_t count = std::min(kRun, size - first);
        out.write(first, count, [&](T* result) {
          multiply_by_slopes<T>(task.activation, result, grad.read(first, count),
                                saved.read(first, count), count, task.parameter);
        });
      }
    });
  });
}

}  // namespace rt::cpu::RT_ISA
