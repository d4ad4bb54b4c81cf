// Chooses a convolution's algorithm, and gives it the layout that it wants.
#include "cpu/convolution/algorithms.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_LEVEL {
namespace {

ConvolutionTask with_tensors(const ConvolutionTask& task, const Tensor& out, const Tensor& input) {
  return {out,         input,        task.weight,   task.bias,
          task.stride, task.padding, task.dilation, task.groups};
}

// A 1x1 filter that visits every position is a matrix product as it stands.
bool run_as_matmul(const ConvolutionTask& task) {
  const Dims& in = task.input.shape();
  const Dims& out = task.out.shape();
  if (task.groups != 1 || task.weight.size(2) * task.weight.size(3) != 1 ||
      task.stride != AxisPair{1, 1} || in.slice(2, 4) != out.slice(2, 4)) {
    return false;
  }
  const std::optional<Tensor> input = task.input.try_view({in[0], in[1], in[2] * in[3]});
  if (!input) return false;
  const Tensor bias = task.bias ? task.bias->unsqueeze(1) : Tensor();
  launch(MatmulTask{task.out.view({out[0], out[1], out[2] * out[3]}),
                    task.weight.view({out[1], in[1]}), *input, task.bias ? &bias : nullptr});
  return true;
}

template <class T>
void convolve(const ConvolutionTask& task) {
  constexpr int64_t kFewFilters = 8;
  const BiasArray<T> bias(task.bias);
  const Tensor& input = task.input;
  const int64_t filters = task.out.size(1) / task.groups;
  const bool channels_last = !task.out.is_contiguous();

  if (channels_last && filters == 1 && task.weight.size(1) == 1) {
    const Dims strides = dense_strides(input.shape(), {1, 3, 2, 0});
    const bool ready =
        input.dtype() == dtype_of<T> && strides_match(input.shape(), input.strides(), strides);
    return convolve_depthwise_channels_last(
        with_tensors(task, task.out, ready ? input : copy_as(input, strides, dtype_of<T>)),
        bias.data());
  }
  const Tensor planar = input.stride(3) == 1 ? input : contiguous_copy(input);
  if (filters > kFewFilters) {
    convolve_as_product(with_tensors(task, task.out, planar), bias.data());
  } else if (channels_last) {
    const Tensor out = Tensor::empty(input.device(), task.out.shape(), task.out.dtype());
    convolve_directly(with_tensors(task, out, planar), bias.data());
    launch(CopyTask{task.out, out});
  } else {
    convolve_directly(with_tensors(task, task.out, planar), bias.data());
  }
}

}  // namespace

void VectorKernels::run(const ConvolutionTask& task) const {
  if (run_as_matmul(task)) return;
  with_float_type(task.out.dtype(), [&]<class T> { convolve<T>(task); });
}

}  // namespace rt::cpu::RT_LEVEL
