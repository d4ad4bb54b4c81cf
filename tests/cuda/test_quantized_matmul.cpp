#include <numeric>

#include "cpu_reference.h"
#include "cuda/kernels/quantized_geometry.h"
#include "packed_matrices.h"

namespace rt::testing {
namespace {

using cuda::QuantizedGeometry;
using quantized::kFormats;
using quantized::kInt4;
using quantized::kInt8;

// In float64, since the CPU's own quantized matmul rounds its input.
Tensor product(const Tensor& x, const PackedWeight& weight, const Tensor& bias = {}) {
  const Values input = values_of(x), weights = weight.values();
  const Values added = bias.defined() ? values_of(bias) : Values(weight.rows);
  Values sums;
  for (int64_t i = 0; i < x.size(0) * weight.rows; ++i) {
    const auto row = input.begin() + i / weight.rows * weight.cols;
    sums.push_back(std::inner_product(
        row, row + weight.cols, &weights[i % weight.rows * weight.cols], added[i % weight.rows]));
  }
  const Tensor out = Tensor::empty(cpu::device(), {x.size(0), weight.rows}, Float64);
  assign(out, sums);
  return out;
}

Tensor as(DType dtype, const Tensor& x) { return ops::compute("type", {x, dtype}); }

// By default the tolerance is for inputs within [-1, 1], and too small for 16 bits of a float32.
void expect_product(const Tensor& x, const PackedWeight& weight, int shift = 0, double size = 1) {
  const HeapTensor bias = sixteenths({weight.rows}, x.dtype());
  const Tensor out =
      ops::compute("quantized_linear", {to_gpu(x, shift), to_gpu(weight.packed), weight.number(),
                                        Scalar(weight.rows), to_gpu(bias)});
  expect_same(message(weight.format.name, " product of ", describe(x)),
              as(x.dtype(), product(x, weight, bias)), out, size * std::sqrt(weight.cols) / 2);
}

TEST(quantized_matmuls_serve_every_format_and_dtype) {
  for (const quantized::Format& format : kFormats) {
    const PackedWeight weight = random_weight(format, 35, 168);
    for (DType dtype : kGpuFloats) {
      for (int rows : {7, 10}) expect_product(random_tensor({rows, 168}, dtype), weight);
    }
  }
}

TEST(quantized_matmuls_are_right_in_every_geometry) {
  // Rows, features and depth. A GPU of any size cuts the narrowest into parts.
  const Dims cases[] = {{1, 1, 1},     {1, 13, 1096}, {2, 16, 512}, {3, 15, 552},  {4, 30, 328},
                        {5, 32, 264},  {8, 9, 288},   {11, 7, 296}, {1, 40, 2312}, {16, 33, 1152},
                        {17, 17, 128}, {48, 5, 160},  {1, 260, 8}};
  for (const Dims& sizes : cases) {
    const HeapTensor x = random_tensor({sizes[0], sizes[2]}, DType::BFloat16);
    expect_product(x, random_weight(kInt4, sizes[1], sizes[2]));
    expect_product(as(Float32, x), random_weight(kInt8, sizes[1], sizes[2]));
  }
}

TEST(quantized_matmuls_read_any_layout) {
  for (DType dtype : {Float32, DType::Float16}) {
    const PackedWeight weight = random_weight(kInt8, 33, 136), odd = random_weight(kInt4, 3, 531);
    for (Layout layout : {Transposed, PaddedRows, Spaced}) {
      expect_product(random_tensor({9, 136}, dtype, layout), weight);
    }
    expect_product(random_tensor({2, 136}, dtype), weight, 1);
    expect_product(random_tensor({1, 136}, dtype).expand({3, 136}), weight);
    for (int rows : {1, 2}) expect_product(random_tensor({rows, 531}, dtype), odd);
  }
}

TEST(quantized_matmuls_give_infinities_and_nan_as_floats_do) {
  for (const quantized::Format& format :
       {std::cref(kInt8), std::cref(kInt4), std::cref(kFormats[4])}) {
    const PackedWeight weight = random_weight(format, 33, 136);
    for (DType dtype : kGpuFloats) {
      const HeapTensor x = random_tensor({5, 136}, dtype);
      Values values = values_of(x);
      values[3] = values[2 * 136 + 5] = INFINITY;
      values[136 + 135] = values[2 * 136 + 6] = -INFINITY;
      values[3 * 136] = NAN;
      assign(x, values);
      expect_product(x, weight);
    }
  }
}

TEST(quantized_matmuls_overflow_only_if_the_result_does) {
  for (const quantized::Format& format : {std::cref(kInt8), std::cref(kInt4)}) {
    const PackedWeight weight(format, 33, 128);
    weight.fill([] { return 0xfefefefe; }, [](bool) { return 0x1p-16f; });
    for (DType dtype : kGpuFloats) {
      const HeapTensor x({1, 128}, dtype);
      assign(x, Values(128, dtype == DType::Float16 ? 65504 : 0x1p127));
      CHECK(std::isfinite(values_of(as(dtype, product(x, weight)))[0]));
      expect_product(x, weight);
    }
  }
}

TEST(tall_quantized_matmuls_are_left_to_cublas) {
  const PackedWeight weight = random_weight(kInt8, 3, 8);
  for (DType dtype : kGpuFloats) {
    const int64_t most = cuda::most_quantized_rows(dtype);
    expect_product(random_tensor({most, 8}, dtype), weight);
    CHECK_THROWS(TorchIsFaster, "cuBLAS",
                 expect_product(random_tensor({most + 1, 8}, dtype), weight));
  }
}

// Exact in any order, so that the epilogue's roundings can be compared.
PackedWeight exact_weight(const quantized::Format& format, int64_t rows, int64_t cols) {
  const PackedWeight weight(format, rows, cols);
  weight.fill([] { return static_cast<uint32_t>(random_below(int64_t{1} << 32)); },
              [&](bool) { return (random_below(5) - 2) / (format.bits == 8 ? 1024.0f : 64.0f); });
  return weight;
}

struct Layers {
  Layers(std::vector<PackedWeight> given, const HeapTensor& x) : x(x) {
    for (const PackedWeight& weight : given) {
      const HeapTensor bias = sixteenths({weight.rows}, x.dtype(), Spaced);
      products.push_back(product(x, weight, bias));
      packed.push_back(to_gpu(weight.packed));
      biases.push_back(to_gpu(bias));
      formats.push_back(&weight.format - kFormats);
      widths.push_back(weight.rows);
    }
  }

  Tensor run(const std::vector<ops::Keyword>& epilogue) const {
    return ops::compute("fused_quantized_linear", {to_gpu(x), packed, formats, widths, biases},
                        epilogue);
  }

  const HeapTensor x;
  std::vector<Tensor> products, packed, biases;
  Dims formats, widths;
};

// One that the matmul's kernel holds, and one that is too long. Both are relu(x) * 2.
const std::string kActivations[] = {"relu x0; mul t0 2", [] {
                                      std::string text = "relu x0";
                                      for (int i = 0; i < 20; ++i) text += message("; neg t", i);
                                      return text + "; mul t20 2";
                                    }()};

Tensor activated(const Tensor& x) {
  return ops::compute("mul", {ops::compute("relu", {x}), Scalar(2)});
}

TEST(fused_quantized_layers_lie_side_by_side) {
  for (DType dtype : kGpuFloats) {
    const Layers layers({exact_weight(kInt4, 19, 136), exact_weight(kFormats[5], 5, 136),
                         exact_weight(kInt8, 16, 136)},
                        sixteenths({3, 136}, dtype));
    const Tensor wide = ops::compute("cat", {layers.products, Scalar(1)});
    expect_same("the products", as(dtype, wide), layers.run({}), kExact);
    for (const std::string_view activation : kActivations) {
      for (const Tensor& residual :
           {sixteenths({3, 40}, dtype, Transposed), sixteenths({40}, Float32)}) {
        expect_same("the epilogue", activated(as(dtype, ops::compute("add", {wide, residual}))),
                    layers.run({{"residual", to_gpu(residual)}, {"activation", activation}}),
                    kExact);
      }
    }
  }
}

TEST(one_quantized_layer_gates_another) {
  for (const Dims& sizes : {Dims{1, 9, 1064}, Dims{9, 35, 168}}) {
    for (DType dtype : {Float32, DType::BFloat16}) {
      const Layers layers(
          {exact_weight(kInt4, sizes[1], sizes[2]), exact_weight(kInt8, sizes[1], sizes[2])},
          sixteenths({sizes[0], sizes[2]}, dtype));
      const Tensor gated =
          ops::compute("mul", {activated(as(dtype, layers.products[0])), layers.products[1]});
      for (const std::string_view activation : kActivations) {
        expect_same("the gated product", as(dtype, gated),
                    layers.run({{"activation", activation}, {"gated", true}}), kExact);
      }
    }
  }
}

TEST(quantized_experts_take_their_own_rows) {
  const PackedWeight experts[] = {exact_weight(kInt4, 7, 40), exact_weight(kInt4, 7, 40)};
  const Tensor stack =
      to_gpu(ops::compute("stack", {std::vector<Tensor>{experts[0].packed, experts[1].packed}}));
  const HeapTensor x = sixteenths({3, 2, 40}, Float32), chosen({3}, Int32);
  assign(chosen, {1, 0, 1});
  const Tensor out = ops::compute(
      "quantized_experts", {to_gpu(x), stack, Scalar(1), Scalar(7), ops::Value(), to_gpu(chosen)});
  for (int i = 0; i < 3; ++i) {
    expect_same("an expert's product", as(Float32, product(x.select(0, i), experts[i != 1])),
                out.select(0, i), kExact);
  }
}

TEST(quantized_layers_of_real_sizes_occupy_a_gpu) {
  for (int multiprocessors : {46, 108, 132}) {
    for (int width : {576, 768, 1024, 2048, 4096, 14336, 151936}) {
      for (int depth : {576, 768, 4096, 14336}) {
        for (int rows : {1, 2, 4, 8, 16}) {
          const QuantizedGeometry geometry =
              QuantizedGeometry::plan({rows, width / 16, depth, DType::BFloat16}, multiprocessors);
          const int64_t blocks = geometry.panels * geometry.parts * geometry.row_groups;
          CHECK(blocks >= (rows <= 4 ? multiprocessors : multiprocessors / 2));
          CHECK(geometry.threads() <= 32 * QuantizedGeometry::kMostWarps && geometry.warps > 1);
          // A deep layer has enough warps for the latency of memory.
          if (rows == 1 && depth >= 4096) CHECK(blocks * geometry.warps >= 8 * multiprocessors);
        }
      }
    }
  }
}

}  // namespace
}  // namespace rt::testing
