// The tasks whose operands and results are rounded to half precision. Sums are float32.
#include "common/quantized_tasks.h"
#include "cpu/precision.h"
#include "npu/clock.h"
#include "npu/kernels.h"
#include "npu/on_host.h"

namespace rt::npu {
namespace {

// One task's tensors, as the matrix unit has them.
class Rounding {
 public:
  explicit Rounding(const Tensor& out)
      : out_(host(out)), sums_(is_rounded(out) ? host.keep(half_like(out_)) : out_) {}

  const Tensor& operator()(const Tensor& operand) {
    const Tensor& seen = host(operand);
    if (!is_rounded(seen)) return seen;
    Tensor distinct = seen;
    for (int dim = 0; dim < seen.rank(); ++dim) {
      if (seen.stride(dim) == 0) distinct = distinct.narrow(dim, 0, 1);
    }
    const Tensor rounded = half_like(distinct);
    launch(CopyTask{rounded, distinct});
    return host.keep(rounded.expand(seen.shape()));
  }
  const Tensor* operator()(const Tensor* operand) { return operand ? &(*this)(*operand) : nullptr; }

  const Tensor& sums() const { return sums_; }

  // Moves the sums to the task's output.
  const Tensor& store() const {
    if (&sums_ != &out_) launch(CopyTask{out_, sums_});
    return out_;
  }

  OnHost host;

 private:
  bool is_rounded(const Tensor& tensor) const { return half_ && tensor.dtype() != DType::Float16; }

  static Tensor half_like(const Tensor& tensor) {
    const Dims& shape = tensor.shape();
    return Tensor::empty(cpu::device(), shape,
                         tensor.is_dense() ? tensor.strides() : contiguous_strides(shape),
                         DType::Float16);
  }

  const bool half_ = settings().half_matmuls;
  const Tensor &out_, &sums_;
};

int64_t bytes_of(const Tensor* tensor) { return tensor ? tensor->distinct_bytes() : 0; }

Work work_of(const Matmul& matmul) { return matmul_work(settings().hardware, matmul); }

Work multiply(const MatmulTask& task) {
  Rounding rounded(task.out);
  launch(MatmulTask{rounded.sums(), rounded(task.a), rounded(task.b), rounded(task.bias)});
  rounded.store();
  const int64_t rows = task.out.size(-2), cols = task.out.size(-1);
  return work_of({task.out.numel() / (rows * cols), rows, cols, task.a.size(-1), bytes_of(&task.a),
                  bytes_of(&task.b), bytes_of(&task.out) + bytes_of(task.bias)});
}

Work convolve(const ConvolutionTask& task, const Tensor* bias) {
  Rounding rounded(task.out);
  launch(ConvolutionTask{rounded.sums(), rounded(task.input), rounded(task.weight), rounded(bias),
                         task.stride, task.padding, task.dilation, task.groups});
  rounded.store();
  const int64_t filters = task.out.size(1);
  return work_of({task.groups, task.out.numel() / filters, filters / task.groups,
                  task.weight.numel() / filters, bytes_of(&task.input), bytes_of(&task.weight),
                  bytes_of(&task.out) + bytes_of(bias)});
}

// The bias that no scale precedes joins the sums, as it would without fusion.
const Tensor* bias_of_sums(const Epilogue& epilogue) {
  return epilogue.scale ? epilogue.inner_bias : epilogue.bias;
}

// The rest of an epilogue is the vector unit's, so it keeps its dtype. It works on chip.
Work finish(const Tensor& result, const Epilogue& epilogue) {
  OnHost host;
  const Tensor out = result.seen_by(cpu::device());
  const auto per_channel = [&](const Tensor* values) -> Operand {
    if (!values) return 0.0;
    return host.keep(out.rank() == 2 ? host(*values) : host(*values).unsqueeze(1).unsqueeze(2));
  };
  int64_t cost = 0;
  const auto update = [&](ElementwiseOp op, std::initializer_list<Operand> inputs) {
    launch(ElementwiseTask{op, DType::Float32, out, inputs});
    ++cost;
  };
  if (epilogue.scale) {
    update(ElementwiseOp::scale_shift,
           {out, per_channel(epilogue.scale), per_channel(epilogue.bias)});
  }
  if (epilogue.residual) update(ElementwiseOp::add, {out, host(*epilogue.residual), 1.0});
  if (epilogue.activation) {
    const Tensor input = Tensor::empty(cpu::device(), out.shape(), out.dtype());
    launch(CopyTask{input, out});
    launch(RowProgramTask{
        out, {&out, 1}, {&input, 1}, *epilogue.activation, out.shape(), DType::Float32});
    cost += cost_of(*epilogue.activation);
  }
  return vector_work(settings().hardware, 1.0 * out.numel() * cost, host.bytes);
}

}  // namespace

void SimulatedKernels::run(const MatmulTask& task) const { record_task(multiply(task)); }

void SimulatedKernels::run(const ConvolutionTask& task) const {
  record_task(convolve(task, task.bias));
}

void SimulatedKernels::run(const FusedMatmulTask& task) const {
  const Work matmul = multiply({task.out, task.a, task.b, bias_of_sums(task.epilogue)});
  record_task(matmul + finish(task.out, task.epilogue));
}

void SimulatedKernels::run(const FusedConvolutionTask& task) const {
  const Work matmul = convolve(task.convolution, bias_of_sums(task.epilogue));
  record_task(matmul + finish(task.out, task.epilogue));
}

void SimulatedKernels::run(const QuantizedMatmulTask& task) const {
  Rounding rounded(task.out);
  const cpu::WideInputs wide;  // Its own inputs are float16.
  const PackedMatrix weight{rounded.host(task.weight.packed), task.weight.format};
  launch(QuantizedMatmulTask{rounded.sums(), rounded(task.input), weight, rounded(task.bias)});
  rounded.store();
  record_task(
      work_of({1, task.out.size(0), task.out.size(1), task.input.size(1), bytes_of(&task.input),
               bytes_of(task.weight.packed), bytes_of(&task.out) + bytes_of(task.bias), true}));
}

// Two matmuls around a softmax, whose scores never leave the chip. Causality saves nothing.
void SimulatedKernels::run(const AttentionTask& task) const {
  Rounding rounded(task.out);
  launch(AttentionTask{rounded.sums(), rounded(task.query), rounded(task.key), rounded(task.value),
                       rounded.host(task.mask), task.scale, task.causal});
  rounded.store();
  const Hardware& hardware = settings().hardware;
  const int64_t heads = task.query.size(0) * task.query.size(1);
  const int64_t queries = task.query.size(2), keys = task.key.size(2);
  record_task(work_of({heads, queries, keys, task.query.size(3), bytes_of(&task.query),
                       bytes_of(&task.key), 0}) +
              vector_work(hardware, 1.0 * heads * queries * keys * hardware.softmax_cost,
                          bytes_of(task.mask)) +
              work_of({heads, queries, task.value.size(3), keys, 0, bytes_of(&task.value),
                       bytes_of(&task.out)}));
}

}  // namespace rt::npu
