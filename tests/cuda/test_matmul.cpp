#include "packed_matrices.h"
#include "twins.h"

namespace rt::testing {
namespace {

// Rows, output features and depth.
const Dims kProducts[] = {{1, 1, 1},   {1, 70, 64}, {1, 9, 4104}, {2, 33, 776},
                          {3, 18, 67}, {4, 260, 8}, {4, 5, 2051}};

TEST(linear_agrees_for_a_few_rows) {
  for (const Dims& sizes : kProducts) {
    for (DType dtype : kGpuFloats) {
      const HeapTensor x = sixteenths({sizes[0], sizes[2]}, dtype);
      const HeapTensor weight = sixteenths({sizes[1], sizes[2]}, dtype);
      expect_same("linear", {x, weight}, kExact);
      expect_same("linear", {x, weight, sixteenths({sizes[1]}, dtype, Spaced)}, kExact);
    }
  }
  const HeapTensor x = sixteenths({2, 1, 64}, Float32);
  expect_same("linear", {x, sixteenths({7, 64}, Float32, PaddedRows)}, kExact);
  expect_same("linear", {x, sixteenths({7, 64}, Float32)}, kExact, {}, 1);
}

TEST(a_few_rows_get_their_whole_epilogue) {
  std::string too_long = "neg x0";
  for (int i = 0; i < 20; ++i) too_long += message("; sub 1 t", i, " 1");
  // The second fills every slot, and the third has its output before its end.
  const std::string activations[] = {
      "relu x0", "neg x0; abs x0; floor x0; where t0 t1 t2; to_float16 t3; sub t4 x0 2",
      "to_bfloat16 x0; blend t0 2 x0 0.5 4; exp t1 -> t1", too_long};
  const ops::Value none = std::monostate{};
  for (const Dims& sizes : {Dims{1, 70, 64}, Dims{3, 18, 67}, Dims{4, 9, 8}}) {
    for (DType dtype : kGpuFloats) {
      const HeapTensor x = sixteenths({sizes[0], sizes[2]}, dtype);
      const HeapTensor weight = sixteenths({sizes[1], sizes[2]}, dtype);
      const HeapTensor bias = sixteenths({sizes[1]}, dtype, Spaced);
      const HeapTensor residual = sixteenths({sizes[0], sizes[1]}, dtype, Transposed);
      const HeapTensor scale = random_tensor({sizes[1]}, Float32, Contiguous, 2, 1);
      expect_same("fused_linear", {x, weight, bias, none, residual}, kExact);
      expect_same("fused_linear",
                  {x, weight, bias, scale, none, none, sixteenths({sizes[1]}, dtype)}, kExact);
      for (std::string_view activation : activations) {
        expect_same("fused_linear", {x, weight, bias, none, residual, activation}, kExact);
      }
    }
  }
}

TEST(other_matmuls_are_left_to_cublas) {
  const Tensor few = to_gpu(sixteenths({2, 8}, Float32)),
               square = to_gpu(sixteenths({8, 8}, Float32));
  CHECK_THROWS(TorchIsFaster, "cuBLAS", ops::compute("linear", {square, square}));
  CHECK_THROWS(TorchIsFaster, "cuBLAS", ops::compute("mm", {few, square}));
}

TEST(dequantized_rows_are_the_cpus) {
  for (const quantized::Format& format : quantized::kFormats) {
    for (const Dims& shape : {Dims{1, 1}, Dims{70, 72}, Dims{19, 45}}) {
      const PackedWeight weight = random_weight(format, shape[0], shape[1]);
      const Tensor& packed = weight.packed;
      const Scalar number = weight.number(), rows = shape[0], cols = shape[1];
      const HeapTensor index({2, 40}, Int32);
      Values picks(index.numel());
      for (double& pick : picks) pick = random_below(shape[0]);
      assign(index, picks);
      for (DType dtype : kGpuFloats) {
        expect_same("dequantize_rows", {packed, number, rows, cols, dtype}, kExact);
        expect_same("quantized_embedding", {index, packed, number, rows, cols, dtype}, kExact);
      }
    }
  }
}

TEST(the_largest_weights_of_a_dtype_stay_finite) {
  const HeapTensor weight({1, 2}, Float32);
  for (DType dtype : kGpuFloats) {
    assign(weight, {largest_finite(dtype), -largest_finite(dtype)});
    const Tensor packed = ops::compute("quantize_rows", {weight, Scalar(0)});
    expect_same("dequantize_rows", {packed, Scalar(0), Scalar(1), Scalar(2), dtype}, kExact);
  }
}

// The CPU's own quantized product rounds its input, so the reference is its float product.
TEST(the_quantized_matmul_is_that_of_the_dequantized_weight) {
  std::vector<Dims> cases(std::begin(kProducts), std::end(kProducts));
  cases.insert(cases.end(), {{7, 20, 40}, {16, 16, 32}});
  for (const quantized::Format& format : quantized::kFormats) {
    for (const Dims& sizes : cases) {
      const Scalar features = sizes[1], depth = sizes[2];
      const PackedWeight stored = random_weight(format, sizes[1], sizes[2]);
      const Tensor& packed = stored.packed;
      const Tensor weight =
          ops::compute("dequantize_rows", {packed, stored.number(), features, depth, Float32});
      for (DType dtype : kGpuFloats) {
        if (format.factors != DType::BFloat16 && dtype != Float32) continue;
        const HeapTensor x =
            sixteenths({sizes[0], sizes[2]}, dtype, sizes[0] == 2 ? Transposed : Contiguous);
        const HeapTensor bias = sixteenths({sizes[1]}, dtype);
        const Tensor wide = ops::compute(
            "linear", {ops::compute("float", {x}), weight, ops::compute("float", {bias})});
        expect_same(
            message(format.name, " product of ", describe(x)), ops::compute("type", {wide, dtype}),
            ops::compute("quantized_linear",
                         {to_gpu(x), to_gpu(packed), stored.number(), features, to_gpu(bias)}),
            4 * std::sqrt(sizes[2]));
      }
    }
  }
}

}  // namespace
}  // namespace rt::testing
