// Chooses the algorithm for a convolution of volumes.
#include "core/parallel.h"
#include "cpu/convolution/volumes.h"
#include "cpu/kernels/staging.h"

namespace rt::cpu::RT_ISA {
namespace {

// A 1x1x1 filter that visits every position sees no difference between volumes and images.
bool run_as_images(const VolumeConvolutionTask& task) {
  const Dims& shape = task.input.shape();
  if (task.weight.shape().slice(2, 5).product() != 1 || task.stride != AxisTriple{1, 1, 1} ||
      task.padding != AxisTriple{}) {
    return false;
  }
  const auto input = task.input.try_view({shape[0], shape[1], shape[2] * shape[3], shape[4]});
  if (!input) return false;
  const Tensor out = as_lines(task.out), weight = as_lines(task.weight);
  const ConvolutionTask images{out, *input, weight, task.bias, {1, 1}, {0, 0}, {1, 1}, task.groups};
  Epilogue epilogue = task.epilogue;
  const Tensor residual = epilogue.residual ? as_lines(*epilogue.residual) : Tensor();
  if (epilogue.residual) epilogue.residual = &residual;
  has_work(epilogue) ? launch(FusedConvolutionTask{out, images, epilogue}) : launch(images);
  return true;
}

// A filter as large as the volumes is a linear layer: some models embed their patches so.
bool run_as_linear(const VolumeConvolutionTask& task) {
  if (task.input.shape().slice(1, 5) != task.weight.shape().slice(1, 5) ||
      task.padding != AxisTriple{} || task.out.numel() != task.out.size(0) * task.out.size(1)) {
    return false;
  }
  const auto as_rows = [](const Tensor& tensor) {
    const Dims shape{tensor.size(0), tensor.numel() / tensor.size(0)};
    return (tensor.is_contiguous() ? tensor : contiguous_copy(tensor)).view(shape);
  };
  const Tensor out = as_rows(task.out), input = as_rows(task.input);
  const Tensor weight = as_rows(task.weight).transpose(0, 1);
  Epilogue epilogue = task.epilogue;
  const Tensor residual = epilogue.residual ? as_rows(*epilogue.residual) : Tensor();
  if (epilogue.residual) epilogue.residual = &residual;
  has_work(epilogue) ? launch(FusedMatmulTask{out, input, weight, epilogue})
                     : launch(MatmulTask{out, input, weight, task.bias});
  return true;
}

}  // namespace

void finish_images(Epilogue epilogue, const Tensor& out, const Tensor& residual) {
  if (!has_work(epilogue)) return;
  if (epilogue.residual) epilogue.residual = &residual;
  // An epilogue is two passes, so its blocks must stay in the cache.
  constexpr int64_t kBlockElements = 32768;
  const int64_t area = out.size(2) * out.size(3);
  const int64_t blocks = ceil_div(area, std::max<int64_t>(kBlockElements / out.size(1), 256));
  const int64_t most = ceil_div(area, blocks), across = ceil_div(area, most);
  parallel_for(out.size(0) * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % across * most;
      finish_block(epilogue, out, i / across,
                   {first, std::min(most, area - first), 0, out.size(1)});
    }
  });
}

void VectorKernels::run(const VolumeConvolutionTask& given) const {
  if (run_as_images(given) || run_as_linear(given)) return;
  VolumeConvolutionTask task = given;
  if (!task.bias) task.bias = take_bias(task.epilogue);
  with_float_type(task.out.dtype(), [&]<class T> {
    const BiasArray<T> bias(task.bias);
    if constexpr (std::is_same_v<T, float>) {
      if (convolve_volume_by_winograd(task, bias.data())) return;
    }
    convolve_volume_patches(task, bias.data());
  });
}

}  // namespace rt::cpu::RT_ISA
