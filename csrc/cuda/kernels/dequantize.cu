#include <cstdio>

#include "common/quantized_tasks.h"
#include "cuda/kernels/pack.cuh"

namespace rt::cuda {
namespace {

using namespace quantized;

template <class T>
struct Arguments {
  T* out;
  Matrix matrix;
  const int64_t* index;
  uint32_t out_rows, cols, blocks;
  int64_t rows;
  bool packed;
};

// A thread makes one pack. A warp takes one block's width of several rows, which share its sectors.
template <class T>
inline constexpr int kThreadsPerRow = kBlockCols / kPackWidth<T>;
template <class T>
inline constexpr int kRowsAtOnce = kBlockThreads / kThreadsPerRow<T>;

template <class T, int Bits>
__global__ void __launch_bounds__(kBlockThreads)
    dequantize_blocks(const __grid_constant__ Arguments<T> arguments) {
  constexpr int kWidth = kPackWidth<T>;
  constexpr float kLimit = largest_finite(dtype_of<T>);
  const uint32_t out_row =
      blockIdx.x / arguments.blocks * kRowsAtOnce<T> + threadIdx.x / kThreadsPerRow<T>;
  const uint32_t col =
      blockIdx.x % arguments.blocks * kBlockCols + threadIdx.x % kThreadsPerRow<T> * kWidth;
  if (out_row >= arguments.out_rows || col >= arguments.cols) return;

  const int64_t row = arguments.index ? arguments.index[out_row] : out_row;
  if (row < 0 || row >= arguments.rows) {
    // As in torch's embedding. To raise an error instead, the host would have to wait.
    if (col == 0) {
      printf("remotetensor: index %lld is out of range\n", static_cast<long long>(row));
      __trap();
    }
    return;
  }
  Block block = arguments.matrix.block(row / kPanelRows, col / kBlockCols);
  block.format.bits = Bits;  // As it was, but now the compiler knows.
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float value = block.weight(row % kPanelRows, col % kBlockCols + i);
    values[i] = value > kLimit ? kLimit : value < -kLimit ? -kLimit : value;
  }

  T* out = arguments.out + size_t{out_row} * arguments.cols;
  if (arguments.packed) return store_pack(out, col, values);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (col + i < arguments.cols) out[col + i] = convert<T>(values[i]);
  }
}

template <class T, int Bits>
void dequantize(const DequantizeTask& task) {
  const Matrix matrix = task.weight.matrix();
  const uint32_t out_rows = task.out.size(0), cols = task.out.size(1), blocks = matrix.blocks;
  launch_kernel(
      Gpu::of(task.out), dequantize_blocks<T, Bits>,
      dim3(ceil_div(out_rows, kRowsAtOnce<T>) * blocks), kBlockThreads,
      Arguments<T>{task.out.data<T>(), matrix, task.index ? task.index->data<int64_t>() : nullptr,
                   out_rows, cols, blocks, task.rows,
                   cols % kPackWidth<T> == 0 && is_aligned(task.out, kPackWidth<T>)});
}

}  // namespace

void GpuKernels::run(const DequantizeTask& task) const {
  require_supported(is_aligned(*task.weight.packed, 16), "the quantized weight is misaligned");
  require_supported(task.out.size(0) <= INT32_MAX && task.out.size(1) <= INT32_MAX,
                    "a size is 2^31 or more");
  with_float_type(task.out.dtype(), [&]<class T> {
    with_bits(*task.weight.format, [&]<int Bits> { dequantize<T, Bits>(task); });
  });
}

}  // namespace rt::cuda
