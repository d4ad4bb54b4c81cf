// Running sums and products, carried in float32.
#include "cuda/kernels/lines.cuh"

namespace rt::cuda {
namespace {

template <class T>
struct Arguments {
  T* out;
  const T* input;
  bool multiplies;
  Lines lines;
};

// A member scans a run of neighbouring elements by itself, so the team meets once for many of them.
template <int Width>
inline constexpr int kRunPacks = Width == 1 ? 8 : 2;

template <class T, int Width>
__global__ void __launch_bounds__(kMostLineThreads)
    scan_lines(const __grid_constant__ Arguments<T> arguments) {
  constexpr int kPacks = kRunPacks<Width>;
  const Lines& lines = arguments.lines;
  const LineTeam team(lines.teams);
  const uint32_t start = lines.start_of(team.line), stride = Width == 1 ? lines.inner.value : Width;
  const uint32_t steps = lines.length / Width, own_steps = team.line < lines.count ? steps : 0;
  const float identity = arguments.multiplies ? 1 : 0;
  const auto combine = [&](float a, float b) { return arguments.multiplies ? a * b : a + b; };

  float carried = identity;
#pragma unroll 1
  for (uint32_t window = 0; window < steps; window += kPacks * team.members) {
    const uint32_t first = window + team.member * kPacks;
    Pack<T, Width> packs[kPacks] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (first + k < own_steps)
        packs[k] = load_pack<Width>(arguments.input, start + (first + k) * stride);
    }
    // What lies past the end of the line affects only what follows it, and is never stored.
    float values[kPacks][Width], running = identity, before = identity;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < Width; ++i) values[k][i] = running = combine(running, packs[k][i]);
    }
    const float whole = team.scanned(running, before, combine);
    before = combine(carried, before);
    carried = combine(carried, whole);
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (float& x : values[k]) x = combine(before, x);
      if (first + k < own_steps) store_pack(arguments.out, start + (first + k) * stride, values[k]);
    }
  }
}

template <class T, int Width>
void scan(const ScanTask& task) {
  const Lines lines = Lines::of<Width>(task.input, task.input.shape());
  launch_kernel(
      Gpu::of(task.out), scan_lines<T, Width>, lines.blocks(), lines.teams.threads(),
      Arguments<T>{task.out.data<T>(), task.input.data<T>(), task.op == ReduceOp::Product, lines});
}

}  // namespace

void GpuKernels::run(const ScanTask& task) const {
  constexpr int64_t kLongestSingleLine = 1 << 16;
  const Dims& shape = task.input.shape();
  require_supported(task.out.dtype() == task.input.dtype(), "no CUDA kernel for mixed dtypes");
  require_worthwhile(shape[0] * shape[2] > 1 || shape[1] <= kLongestSingleLine,
                     "torch spreads the scan of one long line over the whole GPU");
  with_float_type(task.out.dtype(), [&]<class T> {
    const bool packed = Lines::are_packed(shape, kPackWidth<T>, {&task.out, &task.input});
    packed ? scan<T, kPackWidth<T>>(task) : scan<T, 1>(task);
  });
}

}  // namespace rt::cuda
