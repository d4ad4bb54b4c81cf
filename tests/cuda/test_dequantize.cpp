#include "cpu_reference.h"
#include "packed_matrices.h"

namespace rt::testing {
namespace {

TEST(dequantized_rows_are_the_cpus) {
  for (const quantized::Format& format : quantized::kFormats) {
    for (const Dims& shape :
         {Dims{1, 1}, Dims{70, 72}, Dims{19, 45}, Dims{18, 648}, Dims{3, 531}}) {
      const PackedWeight weight = random_weight(format, shape[0], shape[1]);
      const Tensor& packed = weight.packed;
      const Scalar number = weight.number(), rows = shape[0], cols = shape[1];
      const HeapTensor index({2, 10}, Int32);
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

TEST(every_format_is_clamped_to_the_dtype) {
  for (const quantized::Format& format : quantized::kFormats) {
    const PackedWeight weight(format, 16, 160);
    weight.fill(
        [] { return static_cast<uint32_t>(random_below(int64_t{1} << 32)); },
        [](bool is_offset) { return (random_below(5) - 2) * (is_offset ? 7.0f : 6000.0f); });
    expect_same("dequantize_rows",
                {weight.packed, weight.number(), Scalar(16), Scalar(160), DType::Float16}, kExact);
  }
}

}  // namespace
}  // namespace rt::testing
