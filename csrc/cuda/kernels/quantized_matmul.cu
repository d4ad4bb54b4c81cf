// A few rows times one or more quantized weights, with their epilogue, in one launch.
#include "common/fused_tasks.h"
#include "common/quantized_tasks.h"
#include "cuda/kernels/program.cuh"
#include "cuda/kernels/quantized_warp.cuh"

namespace rt::cuda {
namespace {

using namespace quantized;
using Geometry = QuantizedGeometry;

template <class T>
struct Layer {
  Matrix matrix;
  int64_t panel_words;
  const T* bias;
  uint32_t bias_stride, width;
  uint32_t first_column, first_panel, end_panel;  // In the output, and in the grid.
  int format;
};

struct Strides {
  uint32_t row, col;

  static Strides of(const Tensor& matrix) {
    return {uint32_t(matrix.stride(0)), uint32_t(matrix.stride(1))};
  }
  RT_DEVICE uint32_t at(uint32_t i, uint32_t j) const { return i * row + j * col; }
};

template <class T>
struct Arguments {
  Geometry geometry;
  uint32_t rows, depth;
  T* out;
  const T* input;
  Untyped residual;
  bool residual_gates;  // It multiplies the result.
  Strides out_strides, input_strides, residual_strides;
  Layer<T> layers[kMaxRank];
  Activation activation;
};

// By the scalar definition. Taking the scale and the offset out of a sum can overflow where the sum
// does not, or turn an infinity into NaN, so every sum that is not finite is done again here.
template <class T>
RT_DEVICE float plain_product(const Arguments<T>& arguments, const Matrix& matrix, uint32_t row,
                              uint32_t feature) {
  float sum = 0;
#pragma unroll 1
  for (uint32_t col = 0; col < arguments.depth && sum == sum; ++col) {
    const float x = convert<float>(arguments.input[arguments.input_strides.at(row, col)]);
    sum = fmaf(x, matrix.weight(feature, col), sum);
  }
  return sum;
}

// The part of the output that a block of threads makes.
struct Patch {
  uint32_t layer, panel;
  uint32_t first_feature, features;  // In the panel.
  uint32_t first_row, tile_rows;
};

template <class T, int Tiles>
RT_DEVICE Patch patch_of(const Arguments<T>& arguments) {
  const uint32_t parts = arguments.geometry.parts, shift = __ffs(parts) - 1;
  const uint32_t panel = blockIdx.x >> shift, features = kPanelRows >> shift;
  const uint32_t tile_rows = Geometry::kTileRows >> shift;
  uint32_t layer = 0;
#pragma unroll 1
  while (panel >= arguments.layers[layer].end_panel) ++layer;
  return {layer,
          panel - arguments.layers[layer].first_panel,
          (blockIdx.x & (parts - 1)) * features,
          features,
          blockIdx.y * Tiles * tile_rows,
          tile_rows};
}

// Leaves this warp's sums in shares[warp][part][row][feature].
template <class T, int Tiles>
RT_DEVICE void multiply_share(float* shares, const Arguments<T>& arguments, const Patch& patch) {
  const Geometry& geometry = arguments.geometry;
  // The shuffle tells the compiler that all lanes agree, which saves registers.
  const uint32_t warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  const uint32_t group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const uint32_t part = group * geometry.parts / Geometry::kTileRows;
  const uint32_t place = group & (patch.tile_rows - 1);  // Among the groups of its part.
  const bool is_second = warp >= geometry.warps;
  const Layer<T>& layer = arguments.layers[patch.layer + is_second];

  LaneOperands<T, Tiles> lane{layer.matrix.words + patch.panel * layer.panel_words,
                              layer.format,
                              patch.first_feature + 2 * place,
                              quarter,
                              part,
                              {}};
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    const uint32_t row = patch.first_row + tile * patch.tile_rows + place;
    lane.rows[tile] = arguments.input + (row < arguments.rows ? row : arguments.rows - 1) *
                                            arguments.input_strides.row;
  }

  // The rest comes first, so that the runs have all the registers. Its turns go to the last warps.
  WarpSums<T, Tiles> sums;
  const uint32_t own = is_second ? warp - geometry.warps : warp;
#pragma unroll 1
  for (uint32_t turn = geometry.warps - 1 - own; turn < geometry.rest; turn += geometry.warps) {
    sums.add_rest(lane, geometry, turn, arguments.depth, arguments.input_strides.col);
  }
  if (own < geometry.runs) {
    with_format(lane.format,
                [&]<class Known> { sums.template add_runs<Known>(lane, geometry, own); });
  }

  if (2 * quarter * geometry.parts / Geometry::kTileRows != part) return;
  const uint32_t first_row = (warp * geometry.parts + part) * Tiles * patch.tile_rows +
                             (2 * quarter & (patch.tile_rows - 1));
#pragma unroll
  for (int i = 0; i < 4 * Tiles; ++i) {
    const uint32_t row = first_row + i / 4 * patch.tile_rows + i % 2;
    shares[row * patch.features + 2 * place + i % 4 / 2] = sums.totals[i / 4][i % 4];
  }
}

template <class T>
RT_DEVICE float rounded(float value) {
  return convert<float>(convert<T>(value));
}

// The epilogue rounds where the CPU's does.
template <class T>
RT_DEVICE void finish(const float* shares, uint32_t spacing, const Arguments<T>& arguments,
                      const Layer<T>* layers, uint32_t row, uint32_t feature) {
  const uint32_t column = layers->first_column + feature;
  const uint32_t count = arguments.geometry.warps * arguments.geometry.parts;
  float residual[] = {0};
  if (arguments.residual.data) {
    arguments.residual.load(residual, {arguments.residual_strides.at(row, column)});
  }
  float result = residual[0];
#pragma unroll 1
  for (uint32_t factor = 0; factor < arguments.geometry.factors; ++factor) {
    const Layer<T>& layer = layers[factor];
    const float bias = layer.bias ? convert<float>(layer.bias[feature * layer.bias_stride]) : 0;
    float sum = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < count; ++i, shares += spacing) sum += *shares;
    if (!(fabsf(sum) <= FLT_MAX)) sum = plain_product(arguments, layer.matrix, row, feature);
    sum += bias;
    if (factor > 0 || arguments.residual_gates) {
      result *= sum;
    } else {
      result = rounded<T>(arguments.activation(rounded<T>(sum + result)));
    }
  }
  arguments.out[arguments.out_strides.at(row, column)] = convert<T>(result);
}

// The grid's x counts parts of panels, and its y groups of rows.
template <class T, int Tiles>
__global__ void __launch_bounds__(32 * Geometry::kMostWarps)
    multiply_panels(const __grid_constant__ Arguments<T> arguments) {
  __shared__ float shares[Geometry::kMostWarps * Tiles * Geometry::kTileRows * kPanelRows];
  const Patch patch = patch_of<T, Tiles>(arguments);
  multiply_share<T, Tiles>(shares, arguments, patch);
  __syncthreads();

  const Layer<T>* const layers = arguments.layers + patch.layer;
  const uint32_t outputs = Tiles * patch.tile_rows * patch.features;
#pragma unroll 1
  for (uint32_t at = threadIdx.x; at < outputs; at += arguments.geometry.threads()) {
    const uint32_t row = patch.first_row + at * arguments.geometry.parts / kPanelRows;
    const uint32_t feature =
        patch.panel * kPanelRows + patch.first_feature + (at & (patch.features - 1));
    if (row < arguments.rows && feature < layers->width)
      finish(shares + at, outputs, arguments, layers, row, feature);
  }
}

template <class T>
bool has_rows_of_packs(const Tensor& input) {
  return input.stride(1) == 1 && is_aligned(input, kPackWidth<T>) &&
         (input.size(0) == 1 || input.stride(0) % kPackWidth<T> == 0);
}

template <class T>
void multiply(const FusedQuantizedMatmulTask& task, bool residual_gates) {
  Arguments<T> arguments{};
  arguments.residual_gates = residual_gates;
  uint32_t columns = 0, panels = 0;
  for (Layer<T>* layer = arguments.layers; const QuantizedLayer& given : task.layers) {
    require_supported(is_aligned(*given.weight.packed, 8), "the quantized weight is misaligned");
    if (task.gated) columns = panels = 0;
    const Matrix matrix = given.weight.matrix();
    *layer = {matrix,
              matrix.blocks * matrix.format.block_words(),
              nullptr,
              0,
              uint32_t(given.width),
              columns,
              panels,
              uint32_t(panels + panel_count(given.width)),
              number_of(*given.weight.format)};
    if (given.bias) {
      require_32_bit_offsets(*given.bias);
      layer->bias = given.bias->data<T>();
      layer->bias_stride = given.bias->stride(0);
    }
    columns += given.width;
    panels = layer++->end_panel;
  }
  if (task.residual) {
    require_32_bit_offsets(*task.residual);
    arguments.residual = Untyped::of(*task.residual);
    arguments.residual_strides = Strides::of(*task.residual);
  }
  arguments.activation = Activation::of(task.activation);
  arguments.rows = task.input.size(0);
  arguments.depth = task.input.size(1);
  arguments.out = task.out.data<T>();
  arguments.out_strides = Strides::of(task.out);
  arguments.input = task.input.data<T>();
  arguments.input_strides = Strides::of(task.input);

  const Gpu& gpu = Gpu::of(task.out);
  const Geometry::Matmul matmul{
      arguments.rows, panels, arguments.depth, dtype_of<T>, has_rows_of_packs<T>(task.input),
      task.gated};
  const Geometry geometry = Geometry::plan(matmul, gpu.multiprocessors);
  arguments.geometry = geometry;
  launch_kernel(
      gpu, geometry.tiles == 1 ? multiply_panels<T, 1> : multiply_panels<T, Geometry::kMostTiles>,
      dim3(panels * geometry.parts, geometry.row_groups), geometry.threads(), arguments);
}

}  // namespace

void GpuKernels::run(const FusedQuantizedMatmulTask& task) const {
  require_supported(kHasTensorCores, "the build includes a GPU older than sm_80");
  require_worthwhile(task.input.size(0) <= most_quantized_rows(task.input.dtype()),
                     "cuBLAS is better at this matmul");
  require_32_bit_offsets(task.input);
  require_32_bit_offsets(task.out);
  if (task.out.numel() == 0) return;
  with_float_type(task.input.dtype(), [&]<class T> {
    if (Activation::fits(task.activation)) return multiply<T>(task, false);
    // A long activation runs by itself, between the gate and the layer that it multiplies.
    const Tensor& out = task.out;
    multiply<T>(
        {out, task.input, task.gated ? task.layers.first(1) : task.layers, task.residual, nullptr},
        false);
    run(RowProgramTask{out, {&out, 1}, {&out, 1}, *task.activation, out.shape(), DType::Float32});
    if (task.gated) multiply<T>({out, task.input, task.layers.last(1), &out, nullptr}, true);
  });
}

void GpuKernels::run(const QuantizedMatmulTask& task) const {
  require_supported(!task.backward, "no CUDA kernel");
  const QuantizedLayer layer{task.weight, task.bias, task.out.size(1)};
  run(FusedQuantizedMatmulTask{task.out, task.input, {&layer, 1}, nullptr, nullptr});
}

}  // namespace rt::cuda
