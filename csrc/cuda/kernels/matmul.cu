// A few rows times the weight of a linear layer, which is bound by reading the weight once.
#include "common/fused_tasks.h"
#include "cuda/kernels/program.cuh"
#include "cuda/kernels/team.cuh"

namespace rt::cuda {
namespace {

// A team takes this many rows of the weight: that many loads in flight share one of the input.
constexpr int kFeatures = 4;

// A vector along the features, or a matrix like the output.
struct Term {
  Untyped memory;
  uint32_t row_stride, feature_stride;

  static Term of(const Tensor* tensor) {
    if (!tensor) return {};
    require_32_bit_offsets(*tensor);
    return {Untyped::of(*tensor), uint32_t(tensor->rank() == 2 ? tensor->stride(0) : 0),
            uint32_t(tensor->stride(-1))};
  }
};

// Out of line, since it has code for every dtype.
RT_DEVICE_CALL float element_of(Untyped memory, uint32_t offset) {
  float value[1];
  memory.load(value, {offset});
  return value[0];
}

template <class T>
struct Arguments {
  T* out;
  const T *input, *weight;
  uint32_t rows, features, depth;
  uint32_t input_stride, weight_stride;
  Teams teams;
  Term bias, scale, shift, residual;
  Activation activation;
};

// A layer's result is rounded before anything else is done to it, as it is without an epilogue.
template <class T>
RT_DEVICE T finish(float sum, const Arguments<T>& arguments, uint32_t row, uint32_t feature) {
  const auto rounded = [](float x) { return convert<float>(convert<T>(x)); };
  const auto value = [&](const Term& term, float neutral) {
    const uint32_t offset = row * term.row_stride + feature * term.feature_stride;
    return term.memory.data ? element_of(term.memory, offset) : neutral;
  };
  float x = rounded(sum + value(arguments.bias, -0.0f));
  x = rounded(fmaf(x, value(arguments.scale, 1), value(arguments.shift, -0.0f)));
  return convert<T>(arguments.activation(rounded(x + value(arguments.residual, -0.0f))));
}

// Rows and features past the last repeat it, and are not stored. Several rows need more than 64
// registers on sm_80, which the compiler takes only if it is told that three blocks will do.
template <class T, int Rows, int Width>
__global__ void __launch_bounds__(kBlockThreads, Rows > 1 && Width > 1 ? 3 : 0)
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

  // Every member has all the sums, and finishes other ones.
#pragma unroll 1
  for (uint32_t own = team.member; own < Rows * kFeatures; own += team.members) {
    const uint32_t row = own / kFeatures, feature = first_feature + own % kFeatures;
    if (row >= arguments.rows || feature >= arguments.features) continue;
    float sum = 0;
#pragma unroll
    for (uint32_t i = 0; i < Rows * kFeatures; ++i) sum = i == own ? totals[i] : sum;
    arguments.out[row * arguments.features + feature] = finish(sum, arguments, row, feature);
  }
}

template <class T, int Width>
void multiply(const FusedMatmulTask& task) {
  const Gpu& gpu = Gpu::of(task.out);
  const Epilogue& epilogue = task.epilogue;
  const uint32_t rows = task.a.size(0), depth = task.a.size(1), features = task.b.size(1);
  const int64_t lines = ceil_div(features, kFeatures);
  const Teams teams = Teams::plan(gpu, lines, depth / Width, false, {2, kWarpThreads});
  launch_kernel(
      gpu, rows == 1 ? multiply_rows<T, 1, Width> : multiply_rows<T, kMostMatmulRows, Width>,
      dim3(teams.blocks_for(lines)), teams.threads(),
      Arguments<T>{task.out.data<T>(), task.a.data<T>(), task.b.data<T>(), rows, features, depth,
                   uint32_t(task.a.stride(0)), uint32_t(task.b.stride(1)), teams,
                   Term::of(epilogue.scale ? epilogue.inner_bias : epilogue.bias),
                   Term::of(epilogue.scale), Term::of(epilogue.scale ? epilogue.bias : nullptr),
                   Term::of(epilogue.residual), Activation::of(epilogue.activation)});
}

}  // namespace

void GpuKernels::run(const MatmulTask& task) const {
  require_worthwhile(!task.bias || task.bias->rank() == 1, "cuBLAS is better at this matmul");
  run(FusedMatmulTask{task.out, task.a, task.b, {task.bias, nullptr, nullptr, nullptr}});
}

void GpuKernels::run(const FusedMatmulTask& task) const {
  const Tensor &out = task.out, &a = task.a, &b = task.b;
  if (const Program* activation = task.epilogue.activation; !Activation::fits(activation)) {
    FusedMatmulTask before = task;
    before.epilogue.activation = nullptr;
    run(before);
    return run(RowProgramTask{out, {&out, 1}, {&out, 1}, *activation, out.shape(), DType::Float32});
  }
  require_worthwhile(a.rank() == 2 && b.rank() == 2 && a.size(0) <= kMostMatmulRows &&
                         (a.size(1) == 1 || (a.stride(1) == 1 && b.stride(0) == 1)) &&
                         out.is_contiguous() && out.dtype() == a.dtype(),
                     "cuBLAS is better at this matmul");
  for (const Tensor* tensor : {&out, &a, &b}) require_32_bit_offsets(*tensor);
  with_float_type(a.dtype(), [&]<class T> {
    constexpr int kWidth = kPackWidth<T>;
    const bool packed = a.size(1) % kWidth == 0 && a.stride(0) % kWidth == 0 &&
                        b.stride(1) % kWidth == 0 && is_aligned(a, kWidth) && is_aligned(b, kWidth);
    packed ? multiply<T, kWidth>(task) : multiply<T, 1>(task);
  });
}

}  // namespace rt::cuda
