#include "cpu_reference.h"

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

}  // namespace
}  // namespace rt::testing
