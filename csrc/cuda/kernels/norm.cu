#include "cuda/kernels/lines.cuh"

namespace rt::cuda {
namespace {

template <class T>
struct Arguments {
  T* out;
  const T *input, *weight, *bias;
  float epsilon;
  bool centered;
  Lines lines;
};

// The variance has a pass of its own, so that a large mean cannot cancel it away.
template <class T, int Width>
__global__ void __launch_bounds__(kMostLineThreads)
    normalize_rows(const __grid_constant__ Arguments<T> arguments) {
  const LineTeam team(arguments.lines.teams);
  HeldLine<T, Width> row(arguments.input, arguments.lines, team);
  const float length = arguments.lines.length;

  float mean = 0, squares = 0;
  if (arguments.centered) {
    row.pass([&](float (&values)[Width], uint32_t, uint32_t) {
#pragma unroll
      for (float x : values) mean += x;
    });
    mean = team.sum(mean) / length;
  }
  row.pass([&](float (&values)[Width], uint32_t, uint32_t) {
#pragma unroll
    for (float x : values) squares = fmaf(x - mean, x - mean, squares);
  });
  const float scale = 1 / sqrtf(team.sum(squares) / length + arguments.epsilon);

  row.pass([&](float (&values)[Width], uint32_t offset, uint32_t column) {
    // Both loads are under way before either is waited for.
    Pack<T, Width> weights{}, biases{};
    if (arguments.weight) weights = load_pack<Width>(arguments.weight, column);
    if (arguments.bias) biases = load_pack<Width>(arguments.bias, column);
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      values[i] = (values[i] - mean) * scale;
      if (arguments.weight) values[i] *= weights[i];
      if (arguments.bias) values[i] += biases[i];
    }
    store_pack(arguments.out, offset, values);
  });
}

template <class T, int Width>
void normalize(const NormTask& task, const Dims& shape) {
  const auto data = [](const Tensor* tensor) { return tensor ? tensor->data<T>() : nullptr; };
  const Lines lines = Lines::of<Width>(task.input, shape);
  launch_kernel(Gpu::of(task.out), normalize_rows<T, Width>, lines.blocks(), lines.teams.threads(),
                Arguments<T>{data(&task.out), data(&task.input), data(task.weight), data(task.bias),
                             float(task.epsilon), task.centered, lines});
}

}  // namespace

void GpuKernels::run(const NormTask& task) const {
  const Dims shape{task.input.size(0), task.input.size(1), 1};
  const auto tensors = {&task.out, &task.input, task.weight, task.bias};
  for (const Tensor* tensor : tensors) {
    require_supported(!tensor || tensor->dtype() == task.input.dtype(),
                      "no CUDA kernel for mixed dtypes");
  }
  with_float_type(task.input.dtype(), [&]<class T> {
    const bool packed = Lines::are_packed(shape, kPackWidth<T>, tensors);
    packed ? normalize<T, kPackWidth<T>>(task, shape) : normalize<T, 1>(task, shape);
  });
}

}  // namespace rt::cuda
