// The tasks that keep their dtype.
#include "common/image_tasks.h"
#include "common/quantized_tasks.h"
#include "npu/clock.h"
#include "npu/kernels.h"
#include "npu/on_host.h"

namespace rt::npu {
namespace {

int64_t cost_of(ElementwiseOp op) { return is_costly(op) ? settings().hardware.function_cost : 1; }

void charge(double operations, double bytes) {
  record_task(vector_work(settings().hardware, operations, bytes));
}

int64_t total_length(const std::vector<PoolWindow>& windows) {
  int64_t total = 0;
  for (const PoolWindow& window : windows) total += window.count;
  return total;
}

}  // namespace

int64_t cost_of(const Program& program) {
  int64_t cost = 0;
  for (const Program::Step& step : program.steps) {
    const bool is_norm =
        step.action == Program::Action::LayerNorm || step.action == Program::Action::RmsNorm;
    cost += step.action == Program::Action::Elementwise ? cost_of(step.op)
            : is_norm                                   ? settings().hardware.norm_cost
                                                        : 1;
  }
  return cost;
}

void SimulatedKernels::run(const CopyTask& task) const {
  OnHost host;
  launch(CopyTask{host(task.out), host(task.source)});
  charge(0, host.bytes);
}

void SimulatedKernels::run(const PadTask& task) const {
  OnHost host;
  launch(PadTask{host(task.out), host(task.input), task.before, task.mode, task.value});
  charge(0, host.bytes);
}

void SimulatedKernels::run(const ElementwiseTask& task) const {
  OnHost host;
  launch(ElementwiseTask{task.op, task.compute, host(task.out), host.each(task.inputs)});
  charge(1.0 * task.out.numel() * cost_of(task.op), host.bytes);
}

void SimulatedKernels::run(const ReduceTask& task) const {
  OnHost host;
  launch(ReduceTask{task.op, task.compute, host(task.out), host(task.input), host(task.center),
                    task.divisor, task.square_root});
  charge(task.input.numel(), host.bytes);
}

void SimulatedKernels::find_extremes(ReduceOp op, const Tensor& values, const Tensor& indices,
                                     const Tensor& input) const {
  OnHost host;
  const Tensor &lines = host(input), &extremes = host(values);
  launch(ReduceTask{op, widened(input.dtype()), extremes.view({input.size(0), 1, input.size(2)}),
                    lines});
  launch(LocateTask{host(indices), lines, extremes});
  charge(input.numel(), host.bytes);
}

// The mean is an accumulator, not a tensor of the device's, so it may be float64.
void SimulatedKernels::sum_squared_deviations(const ReduceTask& task) const {
  OnHost host;
  const Tensor &input = host(task.input), &out = host(task.out);
  const Tensor mean = Tensor::empty(cpu::device(), out.shape(), task.compute);
  launch(ReduceTask{ReduceOp::Sum, task.compute, mean, input, nullptr,
                    1.0 * input.numel() / out.numel()});
  launch(ReduceTask{task.op, task.compute, out, input, &mean, task.divisor, task.square_root});
  charge(input.numel(), host.bytes);
}

void SimulatedKernels::run(const ScanTask& task) const {
  OnHost host;
  launch(ScanTask{task.op, host(task.out), host(task.input)});
  charge(task.input.numel(), host.bytes);
}

void SimulatedKernels::run(const SoftmaxTask& task) const {
  OnHost host;
  launch(SoftmaxTask{host(task.out), host(task.input), task.logarithm});
  charge(1.0 * task.input.numel() * settings().hardware.softmax_cost, host.bytes);
}

void SimulatedKernels::run(const NormTask& task) const {
  OnHost host;
  launch(NormTask{host(task.out), host(task.input), host(task.weight), host(task.bias),
                  task.epsilon, task.centered});
  charge(1.0 * task.input.numel() * settings().hardware.norm_cost, host.bytes);
}

void SimulatedKernels::run(const PoolTask& task) const {
  OnHost host;
  launch(PoolTask{task.op, host(task.out), host(task.input), task.windows, task.dilation});
  charge(1.0 * task.out.size(0) * task.out.size(1) * total_length(task.windows[0]) *
             total_length(task.windows[1]),
         host.bytes);
}

void SimulatedKernels::run(const DequantizeTask& task) const {
  OnHost host;
  const PackedMatrix weight{host(task.weight.packed), task.weight.format};
  launch(DequantizeTask{host(task.out), weight, host(task.index), task.rows});
  const double unread = std::max(1 - 1.0 * task.out.size(0) / task.rows, 0.0);
  charge(task.out.numel(), host.bytes - unread * task.weight.packed->numel());
}

void SimulatedKernels::run(const RowProgramTask& task) const {
  require_supported(task.compute != DType::Float64, "the device has no float64");
  OnHost host;
  const std::vector<Tensor> outputs = host.each(task.outputs), inputs = host.each(task.inputs);
  launch(RowProgramTask{outputs[0], outputs, inputs, task.program, task.shape, task.compute});
  charge(1.0 * task.shape.product() * cost_of(task.program), host.bytes);
}

}  // namespace rt::npu
