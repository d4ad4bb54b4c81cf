// The updates of torch.optim's SGD and Adam. They write to their arguments, and give True.
#include "common/optimizer_tasks.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/wide_floats.h"

namespace rt::ops {
namespace {

using Tensors = std::vector<Tensor>;

// Torch updates one parameter after another, so each sees what the earlier ones wrote.
void require_apart(const Tensors& parameters, const Tensors& gradients, const Tensors& state) {
  struct Range {
    const std::byte *first, *end;
    bool written;
  };
  std::vector<Range> ranges;
  for (const Tensors* list : {&parameters, &gradients, &state}) {
    for (const Tensor& tensor : *list) {
      if (tensor.numel() == 0) continue;
      const bool written = list != &gradients;
      require_supported(!written || tensor.is_dense(), "a parameter or its state has gaps");
      const int64_t bytes = span_of(tensor.shape(), tensor.strides()) * size_of(tensor.dtype());
      ranges.push_back({tensor.bytes(), tensor.bytes() + bytes, written});
    }
  }
  std::ranges::sort(ranges, {}, &Range::first);
  const std::byte *touched = nullptr, *written = nullptr;
  for (const Range& range : ranges) {
    require_supported(range.first >= (range.written ? touched : written),
                      "parameters share memory with one another, their gradients or their state");
    touched = std::max(touched, range.end);
    if (range.written) written = range.end;
  }
}

double count_in(const Tensor& step) {
  require_supported(step.numel() == 1, "a step is not one number");
  return step.dtype() == DType::Float64 ? *step.data<double>() : *step.data<float>();
}

// The call begins with the parameters, their gradients, and `kept` tensors of state for each:
// the momentum, and for Adam the squares, the step and perhaps the largest squares.
Result update(const Call& call, size_t kept, OptimizerStepTask task) {
  const Tensors &parameters = call.get<Tensors>(0), &gradients = call.get<Tensors>(1),
                &state = call.get<Tensors>(2);
  require(!parameters.empty() && gradients.size() == parameters.size() &&
              state.size() == kept * parameters.size(),
          "the lists do not match");
  Device& device = parameters[0].device();
  require_supported(device.memory() == MemoryKind::Host, "the parameters are not on the host");
  require_apart(parameters, gradients, state);

  std::vector<ParameterUpdate> updates(parameters.size());
  std::vector<std::pair<const Tensor*, Tensor>> copied_state;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    const auto laid_out_alike = [&](const Tensor& tensor, bool written) {
      require_supported(tensor.shape() == parameter.shape() && tensor.dtype() == parameter.dtype(),
                        "a gradient or a state differs from its parameter in shape or dtype");
      if (strides_match(tensor.shape(), tensor.strides(), parameter.strides())) return tensor;
      const Tensor copy = copy_of(tensor, parameter.strides(), tensor.dtype());
      if (written) copied_state.emplace_back(&tensor, copy);
      return copy;
    };
    const std::span own = std::span(state).subspan(i * kept, kept);
    ParameterUpdate& update =
        updates[i] = {parameter, laid_out_alike(gradients[i], false), {}, {}, {}};
    if (kept > 0) update.momentum = laid_out_alike(own[0], true);
    if (kept > 1) update.squares = laid_out_alike(own[1], true), update.step = count_in(own[2]) + 1;
    if (kept > 3) update.largest_squares = laid_out_alike(own[3], true);
  }
  task.updates = updates;
  device.kernels().run(task);

  for (const auto& [original, copy] : copied_state) launch(CopyTask{*original, copy});
  for (size_t i = 0; kept > 1 && i < updates.size(); ++i) {
    const Tensor& step = state[i * kept + 2];
    step.dtype() == DType::Float64 ? ++*step.data<double>() : ++*step.data<float>();
  }
  return Scalar(true);
}

Result sgd_step(const Call& call) {
  return update(call, call.real(6) != 0,
                {.rule = OptimizerStepTask::Sgd,
                 .updates = {},
                 .lr = call.real(3),
                 .weight_decay = call.real(4),
                 .maximize = call.flag(5),
                 .momentum = call.real(6),
                 .dampening = call.real(7),
                 .nesterov = call.flag(8)});
}

Result adam_step(const Call& call) {
  return update(call, call.flag(10) ? 4 : 3,
                {.rule = OptimizerStepTask::Adam,
                 .updates = {},
                 .lr = call.real(3),
                 .weight_decay = call.real(4),
                 .maximize = call.flag(5),
                 .beta1 = call.real(6),
                 .beta2 = call.real(7),
                 .eps = call.real(8),
                 .decoupled_weight_decay = call.flag(9)});
}

}  // namespace

OpList optimizer_ops() {
  // Torch rounds the half types after each of its many operations, which one pass would not do.
  // clang-format off
  return {
    {"sgd_step", kWideFloats, "parameters: tensors, gradients: tensors, state: tensors, lr: number, weight_decay: number, maximize: bool, momentum: number, dampening: number, nesterov: bool", sgd_step},
    {"adam_step", kWideFloats, "parameters: tensors, gradients: tensors, state: tensors, lr: number, weight_decay: number, maximize: bool, beta1: number, beta2: number, eps: number, decoupled_weight_decay: bool, amsgrad: bool", adam_step},
  };
  // clang-format on
}

}  // namespace rt::ops
