// A few rows times a quantized weight, which is dequantized in registers.
#include "common/quantized_tasks.h"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/team.cuh"

namespace rt::cuda {
namespace {

using namespace quantized;

// A 16-byte load is one word of each of four features. So a block of threads takes one panel, as
// four teams side by side, and a warp's load covers 512 contiguous bytes.
constexpr int kFeatures = 4;
constexpr Teams kTeams{kBlockThreads / (kPanelRows / kFeatures), kPanelRows / kFeatures, true};
constexpr int kLoads = 4;
constexpr int kMostWordCols = 8;

template <class T>
struct Arguments {
  T* out;
  const T *input, *bias;
  Matrix matrix;
  uint32_t rows, features;
  uint32_t depth, input_stride;  // Multiples of kMostWordCols.
  Teams teams;
};

// Byte i as a float, by way of 2^23 + byte: the conversion instruction is too slow to keep up.
RT_DEVICE float byte_of(uint32_t word, int i, float bias) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + i)) - (0x1p23f + bias);
}

template <int Bits>
RT_DEVICE float code_of(uint32_t word, int col) {
  if (Bits == 8) return byte_of(word, col, code_bias(Bits));
  return byte_of(word >> (col & 4) & 0x0f0f0f0f, col % 4, 0);
}

// One word of four features, with their scales and offsets.
struct Words {
  struct alignas(16) {
    uint32_t of[kFeatures];
  } codes;
  float scales[kFeatures], offsets[kFeatures];

  // Every thread takes the same branches.
  RT_DEVICE void load(const Block& block, uint32_t word, uint32_t lane) {
    codes = *reinterpret_cast<const decltype(codes)*>(block.words + word * kPanelRows + lane);
    if (block.format.factors == DType::BFloat16) return load_factors<BFloat16>(block, lane);
    if (block.format.factors == DType::Float16) return load_factors<Float16>(block, lane);
    load_factors<float>(block, lane);
  }

  template <class Stored>
  RT_DEVICE void load_factors(const Block& block, uint32_t lane) {
    const Format& format = block.format;
    const Stored* const first = reinterpret_cast<const Stored*>(block.words + format.scales_at());
    Pack<Stored, kFeatures> stored_scales = load_pack<kFeatures>(first, lane), stored_offsets = {};
    if (format.has_offsets()) stored_offsets = load_pack<kFeatures>(first, kPanelRows + lane);
#pragma unroll
    for (int f = 0; f < kFeatures; ++f) {
      scales[f] = stored_scales[f];
      offsets[f] = stored_offsets[f] * (format.offsets == Offsets::ZeroPoints ? -scales[f] : 1);
    }
  }
};

// totals[f] += x . (scale * codes + offset), for one row of the input.
template <int Bits, class T>
RT_DEVICE void accumulate(float* totals, const Words& words, bool has_offsets, const T* input) {
  constexpr int kCols = 32 / Bits;
  constexpr int kWidth = kCols < kPackWidth<T> ? kCols : kPackWidth<T>;
  float dots[kFeatures] = {}, sum = 0;
#pragma unroll
  for (int first = 0; first < kCols; first += kWidth) {
    const Pack<T, kWidth> x = load_pack<kWidth>(input, first);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      sum += x[i];
#pragma unroll
      for (int f = 0; f < kFeatures; ++f) {
        dots[f] = fmaf(x[i], code_of<Bits>(words.codes.of[f], first + i), dots[f]);
      }
    }
  }
#pragma unroll
  for (int f = 0; f < kFeatures; ++f) {
    totals[f] = fmaf(dots[f], words.scales[f], totals[f]);
    if (has_offsets) totals[f] = fmaf(sum, words.offsets[f], totals[f]);
  }
}

// The grid's x counts panels, and its y groups of `Rows` rows.
template <class T, int Bits, int Rows>
__global__ void __launch_bounds__(kBlockThreads)
    multiply_panel(const __grid_constant__ Arguments<T> arguments) {
  constexpr int kCols = 32 / Bits, kWords = kBlockCols / kCols;
  const Team team(arguments.teams);
  const uint32_t first_feature = team.line * kFeatures, first_row = blockIdx.y * Rows;
  const uint32_t steps = arguments.depth / kCols;

  float totals[Rows * kFeatures] = {};
#pragma unroll 1
  for (uint32_t first = team.member; first < steps; first += kLoads * team.members) {
    Words words[kLoads] = {};
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const uint32_t step = first + k * team.members;
      if (step >= steps) continue;
      words[k].load(arguments.matrix.block(blockIdx.x, step / kWords), step % kWords,
                    first_feature % kPanelRows);
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const uint32_t step = first + k * team.members;
      if (step >= steps) continue;
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        const uint32_t row = first_row + i < arguments.rows ? first_row + i : first_row;
        accumulate<Bits>(totals + i * kFeatures, words[k], arguments.matrix.format.has_offsets(),
                         arguments.input + row * arguments.input_stride + step * kCols);
      }
    }
  }
  team.sum(totals);

  if (team.member != 0) return;
#pragma unroll
  for (int i = 0; i < Rows * kFeatures; ++i) {
    const uint32_t row = first_row + i / kFeatures, feature = first_feature + i % kFeatures;
    if (row >= arguments.rows || feature >= arguments.features) continue;
    const float bias = arguments.bias ? convert<float>(arguments.bias[feature]) : 0;
    arguments.out[row * arguments.features + feature] = convert<T>(totals[i] + bias);
  }
}

// The input itself, or a copy whose rows are aligned and padded with zeros to whole words.
Tensor in_whole_words(const Tensor& input) {
  const int64_t depth = input.size(1);
  if (depth % kMostWordCols == 0 && input.stride(1) == 1 && input.stride(0) % kMostWordCols == 0 &&
      is_aligned(input, kMostWordCols)) {
    return input;
  }
  const Dims shape{input.size(0), round_up(depth, kMostWordCols)};
  const Tensor padded = Tensor::empty(input.device(), shape, input.dtype());
  launch(CopyTask{padded.narrow(1, 0, depth), input});
  launch(CopyTask{padded.narrow(1, depth, shape[1] - depth), 0.0});
  return padded;
}

template <class T, int Bits>
void multiply(const QuantizedMatmulTask& task) {
  const Tensor input = in_whole_words(task.input);
  const uint32_t rows = input.size(0), features = task.out.size(1);
  launch_kernel(Gpu::of(task.out),
                rows == 1 ? multiply_panel<T, Bits, 1> : multiply_panel<T, Bits, kMostMatmulRows>,
                dim3(panel_count(features), ceil_div(rows, kMostMatmulRows)), kTeams.threads(),
                Arguments<T>{task.out.data<T>(), input.data<T>(),
                             task.bias ? task.bias->data<T>() : nullptr, task.weight.matrix(), rows,
                             features, uint32_t(input.size(1)), uint32_t(input.stride(0)), kTeams});
}

}  // namespace

void GpuKernels::run(const QuantizedMatmulTask& task) const {
  require_worthwhile(task.input.size(0) <= most_quantized_rows(task.input.dtype()),
                     "cuBLAS is better at this matmul");
  require_supported(is_aligned(*task.weight.packed, 16), "the quantized weight is misaligned");
  require_32_bit_offsets(task.input);
  require_32_bit_offsets(task.out);
  with_float_type(task.input.dtype(), [&]<class T> {
    with_bits(*task.weight.format, [&]<int Bits> { multiply<T, Bits>(task); });
  });
}

}  // namespace rt::cuda
