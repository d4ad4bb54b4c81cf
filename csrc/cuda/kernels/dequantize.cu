#include <cstdio>

#include "common/quantized_tasks.h"
#include "cuda/kernels/quantized_format.cuh"

namespace rt::cuda {
namespace {

using namespace quantized;

template <class T>
struct Arguments {
  T* out;
  const uint32_t* words;
  const int64_t* index;
  int64_t rows;
  uint32_t out_rows, cols, blocks, spans;
  int format;
  bool packed;
};

// A thread makes one pack in each of a run of blocks. A warp takes several rows, which share their
// sectors, and a block of threads a panel's worth of rows and a span of a few runs.
constexpr int kRunBlocks = 4;
template <class T>
inline constexpr int kThreadsPerRow = kBlockCols / kPackWidth<T>;
template <class T>
inline constexpr int kSpanBlocks = kBlockThreads / (kPanelRows * kThreadsPerRow<T>)*kRunBlocks;

// Byte i as a float, by way of 2^23 + byte: the conversion instruction is too slow to keep up.
RT_DEVICE float byte_of(uint32_t word, int i, float bias) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + i)) - (0x1p23f + bias);
}

// What one pack is made from.
template <class T, class Known>
struct Stored {
  using Factor = typename Known::Factor;
  static constexpr int kWidth = kPackWidth<T>, kWordCols = 32 / Known::kBits;
  static constexpr int kWords = (kWidth + kWordCols - 1) / kWordCols;

  uint32_t codes[kWords];
  Factor scale, offset;

  RT_DEVICE void load(const uint32_t* block, uint32_t row, uint32_t col) {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      codes[i] = (block + (col / kWordCols * kPanelRows + row))[i * kPanelRows];
    const Factor* const factors = reinterpret_cast<const Factor*>(block + Known::kScalesAt) + row;
    scale = factors[0];
    if (Known::kHasOffsets) offset = factors[kPanelRows];
  }

  // With the roundings of Block::weight.
  RT_DEVICE void decode(float (&values)[kWidth], uint32_t col) const {
    constexpr float kLimit = largest_finite(dtype_of<T>);
    const float times = convert<float>(scale),
                other = Known::kHasOffsets ? convert<float>(offset) : 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const uint32_t bytes = Known::four_codes(codes[i / kWordCols], col + i / 4 * 4);
      const float code = byte_of(bytes, i % 4, code_bias(Known::kBits));
      const float value = Known::kHasZeroPoints ? times * (code - other) : times * code + other;
      values[i] = fabsf(value) > kLimit ? copysignf(kLimit, value) : value;
    }
  }
};

template <class T, class Known>
RT_DEVICE void decode_run(const Arguments<T>& arguments, T* out, int64_t row, uint32_t first,
                          uint32_t col) {
  constexpr int kWidth = kPackWidth<T>;
  const uint32_t* const blocks =
      arguments.words + (uint64_t(row) / kPanelRows * arguments.blocks + first) * Known::kWords;
  const uint32_t lane = uint64_t(row) % kPanelRows, first_col = first * kBlockCols + col;
  out += first_col;
  float values[kWidth];
  if (arguments.packed && (first + kRunBlocks) * kBlockCols <= arguments.cols) {
    Stored<T, Known> stored[kRunBlocks];
#pragma unroll
    for (int k = 0; k < kRunBlocks; ++k) stored[k].load(blocks + k * Known::kWords, lane, col);
#pragma unroll
    for (int k = 0; k < kRunBlocks; ++k) {
      stored[k].decode(values, col);
      store_pack(out, k * kBlockCols, values);
    }
    return;
  }
#pragma unroll 1
  for (uint32_t k = 0; k < kRunBlocks && first_col + k * kBlockCols < arguments.cols; ++k) {
    Stored<T, Known> stored;
    stored.load(blocks + k * Known::kWords, lane, col);
    stored.decode(values, col);
    if (arguments.packed) {
      store_pack(out, k * kBlockCols, values);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const uint32_t at = k * kBlockCols + i;
      if (first_col + at < arguments.cols) out[at] = convert<T>(values[i]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    dequantize_blocks(const __grid_constant__ Arguments<T> arguments) {
  const uint32_t line = threadIdx.x / kThreadsPerRow<T>;
  const uint32_t out_row = blockIdx.x / arguments.spans * kPanelRows + line % kPanelRows;
  const uint32_t first =
      blockIdx.x % arguments.spans * kSpanBlocks<T> + line / kPanelRows * kRunBlocks;
  const uint32_t col = threadIdx.x % kThreadsPerRow<T> * kPackWidth<T>;
  if (out_row >= arguments.out_rows) return;

  const int64_t row = arguments.index ? arguments.index[out_row] : out_row;
  if (row < 0 || row >= arguments.rows) {
    // As in torch's embedding. To raise an error instead, the host would have to wait.
    if (first == 0 && col == 0) {
      printf("remotetensor: index %lld is out of range\n", static_cast<long long>(row));
      __trap();
    }
    return;
  }
  if (first >= arguments.blocks) return;
  with_format(arguments.format, [&]<class Known> {
    decode_run<T, Known>(arguments, arguments.out + size_t{out_row} * arguments.cols, row, first,
                         col);
  });
}

template <class T>
void dequantize(const DequantizeTask& task) {
  const Matrix matrix = task.weight.matrix();
  const uint32_t out_rows = task.out.size(0), cols = task.out.size(1), blocks = matrix.blocks;
  const uint32_t spans = ceil_div(blocks, kSpanBlocks<T>);
  launch_kernel(Gpu::of(task.out), dequantize_blocks<T>, dim3(panel_count(out_rows) * spans),
                kBlockThreads,
                Arguments<T>{task.out.data<T>(), matrix.words,
                             task.index ? task.index->data<int64_t>() : nullptr, task.rows,
                             out_rows, cols, blocks, spans, number_of(*task.weight.format),

                             cols % kPackWidth<T> == 0 && is_aligned(task.out, kPackWidth<T>)});
}

}  // namespace

void GpuKernels::run(const DequantizeTask& task) const {
  require_supported(task.out.size(0) <= INT32_MAX && task.out.size(1) <= INT32_MAX,
                    "a size is 2^31 or more");
  with_float_type(task.out.dtype(), [&]<class T> { dequantize<T>(task); });
}

}  // namespace rt::cuda
