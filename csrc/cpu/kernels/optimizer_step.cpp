// Threads share the elements of all parameters as if those lay end to end, and visit each once.
// The arithmetic is in the order of torch's own steps.
#include "common/optimizer_tasks.h"
#include "core/parallel.h"
#include "cpu/kernels/kernels.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

// Calls `body(load, store)` at each vector of [begin, end). The two take the start of an array.
template <class T, class Body>
void for_each_vector(int64_t begin, int64_t end, const Body& body) {
  using V = Vec<T>;
  int64_t i = begin;
  for (; i + V::kLanes <= end; i += V::kLanes)
    body([i](const T* from) { return V::load(from + i); }, [i](V x, T* to) { x.store(to + i); });
  if (const int rest = end - i) {
    body([=](const T* from) { return load_partial(from + i, rest, 0); },
         [=](V x, T* to) { store_partial(x, to + i, rest); });
  }
}

template <class T>
T* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? tensor.data<T>() : nullptr;
}

template <class T>
[[gnu::flatten]] void sgd(const OptimizerStepTask& task, const ParameterUpdate& update,
                          int64_t begin, int64_t end) {
  using V = Vec<T>;
  T *const parameter = update.parameter.data<T>(), *const buffer = data_or_null<T>(update.momentum);
  const T* const gradient = update.gradient.data<T>();
  const V sign = task.maximize ? -1 : 1, decay = task.weight_decay, rate = -task.lr;
  const V momentum = task.momentum, share = 1 - task.dampening;
  const bool decays = task.weight_decay != 0, nesterov = task.nesterov;
  for_each_vector<T>(begin, end, [=](auto load, auto store) {
    const V p = load(parameter);
    V g = load(gradient) * sign;
    if (decays) g = fma(p, decay, g);
    if (buffer) {
      const V velocity = fma(g, share, load(buffer) * momentum);
      store(velocity, buffer);
      g = nesterov ? fma(velocity, momentum, g) : velocity;
    }
    store(fma(g, rate, p), parameter);
  });
}

template <class T>
[[gnu::flatten]] void adam(const OptimizerStepTask& task, const ParameterUpdate& update,
                           int64_t begin, int64_t end) {
  using V = Vec<T>;
  T *const parameter = update.parameter.data<T>(), *const average = update.momentum.data<T>();
  T *const squares = update.squares.data<T>(), *const largest =
                                                   data_or_null<T>(update.largest_squares);
  const T* const gradient = update.gradient.data<T>();
  const bool decays_gradient = task.weight_decay != 0 && !task.decoupled_weight_decay;
  const V sign = task.maximize ? -1 : 1, decay = task.weight_decay, eps = task.eps;
  const V kept = task.decoupled_weight_decay ? 1 - task.lr * task.weight_decay : 1;
  // As in lerp, the new average is measured from whichever end is nearer.
  const T weight = 1 - task.beta1;
  const bool from_average = std::abs(weight) < 0.5;
  const V along = from_average ? weight : weight - 1, beta2 = task.beta2, share = 1 - task.beta2;
  const V rate = -task.lr / (1 - std::pow(task.beta1, update.step));
  const V correction = std::sqrt(1 - std::pow(task.beta2, update.step));
  for_each_vector<T>(begin, end, [=](auto load, auto store) {
    const V p = load(parameter), old_m = load(average), old_v = load(squares);
    V g = load(gradient) * sign;
    if (decays_gradient) g = fma(p, decay, g);
    const V m = fma(g - old_m, along, from_average ? old_m : g);
    V v = fma(share * g, g, old_v * beta2);
    // Memory is the limit, and the rows of an embedding that no batch has used stay zero.
    if (any((m != old_m) | (v != old_v))) store(m, average), store(v, squares);
    if (largest) {
      v = select(is_nan(v), v, max(v, load(largest)));
      store(v, largest);
    }
    store(p * kept + rate * m / (sqrt(v) / correction + eps), parameter);
  });
}

}  // namespace

void VectorKernels::run(const OptimizerStepTask& task) const {
  int64_t total = 0;
  for (const ParameterUpdate& update : task.updates) total += update.parameter.numel();
  parallel_for(total, kElementGrain, [&](int64_t begin, int64_t end) {
    for (const ParameterUpdate& update : task.updates) {
      const int64_t count = update.parameter.numel();
      const int64_t first = std::max<int64_t>(begin, 0), last = std::min(end, count);
      begin -= count, end -= count;
      if (first >= last) continue;
      with_float_type(update.parameter.dtype(), [&]<class T> {
        (task.rule == OptimizerStepTask::Sgd ? sgd<T> : adam<T>)(task, update, first, last);
      });
    }
  });
}

}  // namespace rt::cpu::RT_ISA
