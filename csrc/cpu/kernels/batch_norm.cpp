// Both passes of a norm over channels are sums over each channel, and then an affine map of it.
// A thread takes some groups through all of that while they are in its cache. Only where channels
// are last, and so cannot be parted cheaply, do the threads share the rows of each step.
#include "common/image_gradient_tasks.h"
#include "cpu/kernels/channel_steps.h"

namespace rt::cpu::RT_ISA {
namespace {

using namespace channel_steps;

template <class Body>
void for_each_part(const Tensor& images, int64_t groups, const Body& body) {
  const int64_t samples = images.size(0), rows = images.size(1), channels = images.size(2),
                inner = images.size(3), group_size = channels / groups;
  const bool shares_rows = inner == 1 && rows > 64;
  const int64_t width = inner >= kLongRun ? 1 : shares_rows ? 4096 : 256;
  const int64_t at_once = ceil_div(width, group_size * inner), across = ceil_div(groups, at_once);
  const int workers = worker_count(images.numel(), kElementGrain);
  const int64_t parts = samples * across;
  parallel_tasks(parts, shares_rows && parts < workers ? 1 : workers, [&](auto next) {
    while (const auto job = next()) {
      const int64_t sample = *job / across, group = *job % across * at_once;
      body(Part{(sample * rows * channels + group * group_size) * inner, rows, channels * inner,
                std::min(at_once, groups - group) * group_size, inner, sample, group * group_size,
                sample * groups + group, group_size});
    }
  });
}

template <class T>
T* data_from(const Tensor* tensor, int64_t first) {
  return tensor ? tensor->data<T>() + first : nullptr;
}

template <class T>
void normalize(const BatchNormTask& task, const Part& part) {
  const Steps<T> estimate(part.first_eighth()), steps(part);
  const T* const x = task.input.data<T>();
  const T *const weight = data_from<T>(task.weight, part.first_channel), *const bias = data_from<T>(
                                                                             task.bias,
                                                                             part.first_channel);
  T *const mean = data_from<T>(&task.statistics.mean, part.first_statistic),
           *const variance = data_from<T>(&task.statistics.variance, part.first_statistic);
  const int64_t size = part.group_size;

  // Squares are taken around a rough mean, so that taking its error out of them cancels little.
  const int64_t groups = part.groups();
  estimate.sum(x, nullptr);
  for (int64_t group = 0; group < groups; ++group) {
    const T rough = estimate.averages(group).plain;
    for (int64_t c = group * size; c < (group + 1) * size; ++c)
      steps.maps[c].center = std::isfinite(rough) ? rough : 0;
  }
  steps.sum(x, nullptr);
  for (int64_t group = 0; group < groups; ++group) {
    const auto [error, squares] = steps.averages(group);
    mean[group] = steps.maps[group * size].center + error;
    variance[group] = std::max(squares - error * error, 0.0);
    const double scale = 1 / std::sqrt(variance[group] + task.statistics.epsilon);
    for (int64_t c = group * size; c < (group + 1) * size; ++c)
      steps.maps[c] = {mean[group], T(scale * (weight ? weight[c] : 1)), bias ? bias[c] : 0, 0};
  }
  steps.map(task.out.data<T>(), x, nullptr);
}

// Last of all, so that a call that fails has changed nothing.
template <class T>
void update_running(const Tensor* running, const Tensor& batch, double factor, double momentum) {
  T* const values = data_from<T>(running, 0);
  for (int64_t i = 0, count = running ? batch.numel() : 0; i < count; ++i)
    values[i] = momentum * factor * batch.data<T>()[i] + (1 - momentum) * values[i];
}

template <class T>
void differentiate(const BatchNormBackwardTask& task, const Part& part) {
  const Steps<T> steps(part);
  const T *const x = task.input.data<T>(), *const grad = task.grad.data<T>();
  const T* const weight = data_from<T>(task.weight, part.first_channel);
  const T *const mean = data_from<T>(&task.statistics.mean, part.first_statistic),
                 *const variance = data_from<T>(&task.statistics.variance, part.first_statistic);
  const int64_t size = part.group_size, first = part.sample * task.out.size(1) + part.first_channel;
  T *const grad_weight = data_from<T>(&task.out, first), *const grad_bias =
                                                             data_from<T>(&task.grad_bias, first);

  const int64_t groups = part.groups();
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t c = group * size; c < (group + 1) * size; ++c) steps.maps[c].center = mean[group];
  }
  steps.sum(x, grad);
  for (int64_t group = 0; group < groups; ++group) {
    const double scale = 1 / std::sqrt(variance[group] + task.statistics.epsilon);
    const auto [plain, weighted] = steps.averages(group, weight);
    for (int64_t c = group * size; c < (group + 1) * size; ++c) {
      grad_weight[c] = steps.sums[c].weighted * scale;
      grad_bias[c] = steps.sums[c].plain;
      const T direct = scale * (weight ? weight[c] : 1);
      steps.maps[c] = task.statistics_are_constant
                          ? Map<T>{0, direct, 0, 0}
                          : Map<T>{mean[group], T(-weighted * scale * scale * scale),
                                   T(-plain * scale), direct};
    }
  }
  if (!task.grad_input) return;
  T* const out = task.grad_input->data<T>();
  task.statistics_are_constant ? steps.map(out, grad, nullptr) : steps.map(out, x, grad);
}

}  // namespace

void VectorKernels::run(const BatchNormTask& task) const {
  const GroupStatistics& statistics = task.statistics;
  const double count = task.input.numel() / statistics.mean.numel();
  with_float_type(task.out.dtype(), [&]<class T> {
    for_each_part(task.input, statistics.mean.size(1),
                  [&](const Part& part) { normalize<T>(task, part); });
    update_running<T>(task.running_mean, statistics.mean, 1, task.momentum);
    update_running<T>(task.running_variance, statistics.variance, count / (count - 1),
                      task.momentum);
  });
}

void VectorKernels::run(const BatchNormBackwardTask& task) const {
  with_float_type(task.out.dtype(), [&]<class T> {
    for_each_part(task.input, task.statistics.mean.size(1),
                  [&](const Part& part) { differentiate<T>(task, part); });
  });
}

}  // namespace rt::cpu::RT_ISA
