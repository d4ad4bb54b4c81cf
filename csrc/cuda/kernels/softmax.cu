#include "cuda/kernels/lines.cuh"

namespace rt::cuda {
namespace {

struct Arguments {
  void* out;
  const void* input;
  Lines lines;
};

template <class Out, class T, int Width, bool Logarithm>
__global__ void __launch_bounds__(kMostLineThreads)
    softmax_lines(const __grid_constant__ Arguments arguments) {
  const LineTeam team(arguments.lines.teams);
  HeldLine<T, Width> line(static_cast<const T*>(arguments.input), arguments.lines, team);

  // fmaxf passes over NaN, which then reaches every result through the total.
  float largest = -INFINITY, total = 0;
  line.pass([&](float (&values)[Width], uint32_t, uint32_t) {
#pragma unroll
    for (float x : values) largest = fmaxf(largest, x);
  });
  largest = team.reduced(largest, [](float a, float b) { return fmaxf(a, b); });

  line.pass([&](float (&values)[Width], uint32_t, uint32_t) {
#pragma unroll
    for (float& x : values) {
      const float power = expf(x - largest);
      total += power;
      if (!Logarithm) x = power;
    }
  });
  total = team.sum(total);

  const float last = Logarithm ? logf(total) : 1 / total;
  line.pass([&](float (&values)[Width], uint32_t offset, uint32_t) {
    if (!Logarithm && !line.is_resident) {
#pragma unroll
      for (float& x : values) x = expf(x - largest);
    }
#pragma unroll
    for (float& x : values) x = Logarithm ? x - largest - last : x * last;
    store_pack(static_cast<Out*>(arguments.out), offset, values);
  });
}

template <class Out, class T, int Width>
void launch_softmax(const SoftmaxTask& task) {
  const Lines lines = Lines::of<Width>(task.input, task.input.shape());
  launch_kernel(
      Gpu::of(task.out),
      task.logarithm ? softmax_lines<Out, T, Width, true> : softmax_lines<Out, T, Width, false>,
      lines.blocks(), lines.teams.threads(),
      Arguments{task.out.bytes(), task.input.bytes(), lines});
}

template <class Out, class T>
void softmax(const SoftmaxTask& task) {
  constexpr int kWidth = kPackWidth<Out>;
  const bool packed = Lines::are_packed(task.input.shape(), kWidth, {&task.out, &task.input});
  packed ? launch_softmax<Out, T, kWidth>(task) : launch_softmax<Out, T, 1>(task);
}

}  // namespace

void GpuKernels::run(const SoftmaxTask& task) const {
  with_float_type(task.input.dtype(), [&]<class T> {
    if (task.out.dtype() == DType::Float32) return softmax<float, T>(task);
    require_supported(task.out.dtype() == task.input.dtype(), "no CUDA kernel for this dtype");
    softmax<T, T>(task);
  });
}

}  // namespace rt::cuda
