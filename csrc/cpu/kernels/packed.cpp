// Gives matmuls and convolutions with packed weights the layouts that their engines want.
#include "cpu/convolution/channels_last.h"
#include "cpu/gemm/packed_gemm.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

Tensor with_contiguous_rows(const Tensor& matrix) {
  return matrix.stride(1) == 1 ? matrix : contiguous_copy(matrix);
}

}  // namespace

void VectorKernels::run(const PackedMatmulTask& task) const {
  const Epilogue& epilogue = task.epilogue;
  const bool in_place = task.out.stride(1) == 1;
  const Tensor out =
      in_place ? task.out : Tensor::empty(task.out.device(), task.out.shape(), DType::Float32);
  const Tensor a = with_contiguous_rows(task.a);
  const Tensor residual = epilogue.residual ? with_contiguous_rows(*epilogue.residual) : Tensor();
  const BiasArray<float> bias(epilogue.bias);
  const PackedGemm gemm{.rows = out.size(0),
                        .cols = out.size(1),
                        .a = a.data<float>(),
                        .grid = {a.stride(0)},
                        .segments = kOneSegment,
                        .segment_length = a.size(1),
                        .b = task.packed.data<float>(),
                        .out = out.data<float>(),
                        .out_stride = out.stride(0),
                        .bias = bias.data(),
                        .residual = epilogue.residual ? residual.data<float>() : nullptr,
                        .residual_stride = epilogue.residual ? residual.stride(0) : 0,
                        .activation = epilogue.activation};
  gemm.run(gemm.workers());
  if (!in_place) launch(CopyTask{task.out, out});
}

void VectorKernels::run(const PackedConvolutionTask& task) const {
  const bool in_place = is_channels_last(task.out), winograd = task.packed.rank() == 4;
  const Dims& shape = task.out.shape();
  const Tensor out = in_place ? task.out
                              : Tensor::empty(task.out.device(), shape,
                                              channels_last_strides(shape), DType::Float32);
  const Tensor input = winograd ? as_channels_last(task.input) : task.input;
  Epilogue epilogue = task.epilogue;
  const Tensor residual = epilogue.residual ? as_channels_last(*epilogue.residual) : Tensor();
  if (epilogue.residual) epilogue.residual = &residual;
  const BiasArray<float> bias(epilogue.bias);
  (winograd ? convolve_by_winograd : convolve_packed_patches)(
      {out, input, task.packed, task.stride, task.padding, task.dilation, epilogue}, bias.data());
  if (!in_place) launch(CopyTask{task.out, out});
}

}  // namespace rt::cpu::RT_ISA
