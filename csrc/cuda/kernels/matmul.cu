// A few rows times the weight of a linear layer, which is bound by reading the weight once.
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/team.cuh"

namespace rt::cuda {
namespace {

// A team takes this many rows of the weight: that many loads in flight share one of the input.
constexpr int kFeatures = 4;

template <class T>
struct Arguments {
  T* out;
  const T *input, *weight, *bias;
  uint32_t rows, features, depth;
  uint32_t input_stride, weight_stride, bias_stride;
  Teams teams;
};

// Rows and features past the last repeat it, and are not stored.
template <class T, int Rows, int Width>
__global__ void __launch_bounds__(kBlockThreads)
    multiply_rows(const __grid_constant__ Arguments<T> arguments) {
  const Team team(arguments.teams);
  const uint32_t first_feature = team.line * kFeatures;
  const auto at_most = [](uint32_t index, uint32_t count) {
    return index < count ? index : count - 1;
  };

  float totals[Rows * kFeatures] = {};
  for (uint32_t k = team.member * Width; k < arguments.depth; k += team.members * Width) {
    Pack<T, Width> weights[kFeatures];
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) {
      const uint32_t feature = at_most(first_feature + f, arguments.features);
      weights[f] = load_pack<Width>(arguments.weight, feature * arguments.weight_stride + k);
    }
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const Pack<T, Width> x = load_pack<Width>(
          arguments.input, at_most(row, arguments.rows) * arguments.input_stride + k);
#pragma unroll
      for (int f = 0; f < kFeatures; ++f) {
        float& total = totals[row * kFeatures + f];
#pragma unroll
        for (int i = 0; i < Width; ++i) total = fmaf(x[i], weights[f][i], total);
      }
    }
  }
  team.sum(totals);

  if (team.member != 0) return;
#pragma unroll
  for (int i = 0; i < Rows * kFeatures; ++i) {
    const uint32_t row = i / kFeatures, feature = first_feature + i % kFeatures;
    if (row >= arguments.rows || feature >= arguments.features) continue;
    const float bias =
        arguments.bias ? convert<float>(arguments.bias[feature * arguments.bias_stride]) : 0;
    arguments.out[row * arguments.features + feature] = convert<T>(totals[i] + bias);
  }
}

template <class T, int Width>
void multiply(const MatmulTask& task) {
  const Gpu& gpu = Gpu::of(task.out);
  const uint32_t rows = task.a.size(0), depth = task.a.size(1), features = task.b.size(1);
  const int64_t lines = ceil_div(features, kFeatures);
  const Teams teams = Teams::plan(gpu, lines, depth / Width, false, {2, kWarpThreads});
  launch_kernel(gpu,
                rows == 1 ? multiply_rows<T, 1, Width> : multiply_rows<T, kMostMatmulRows, Width>,
                dim3(teams.blocks_for(lines)), teams.threads(),
                Arguments<T>{task.out.data<T>(), task.a.data<T>(), task.b.data<T>(),
                             task.bias ? task.bias->data<T>() : nullptr, rows, features, depth,
                             uint32_t(task.a.stride(0)), uint32_t(task.b.stride(1)),
                             uint32_t(task.bias ? task.bias->stride(0) : 0), teams});
}

}  // namespace

void GpuKernels::run(const MatmulTask& task) const {
  const Tensor &a = task.a, &b = task.b;
  require_worthwhile(a.rank() == 2 && b.rank() == 2 && a.size(0) <= kMostMatmulRows &&
                         (a.size(1) == 1 || (a.stride(1) == 1 && b.stride(0) == 1)) &&
                         task.out.is_contiguous() && task.out.dtype() == a.dtype() &&
                         (!task.bias || task.bias->rank() == 1),
                     "cuBLAS is better at this matmul");
  for (const Tensor* tensor : {&task.out, &a, &b, task.bias}) {
    if (tensor) require_32_bit_offsets(*tensor);
  }
  with_float_type(a.dtype(), [&]<class T> {
    constexpr int kWidth = kPackWidth<T>;
    const bool packed = a.size(1) % kWidth == 0 && a.stride(0) % kWidth == 0 &&
                        b.stride(1) % kWidth == 0 && is_aligned(a, kWidth) && is_aligned(b, kWidth);
    packed ? multiply<T, kWidth>(task) : multiply<T, 1>(task);
  });
}

}  // namespace rt::cuda
