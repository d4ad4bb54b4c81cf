// Quantizing and dequantizing, against the scalar definition of the formats.
#include <cstring>

#include "packed_matrices.h"

namespace rt::testing {
namespace {

using namespace quantized;

constexpr DType kDTypes[] = {Float32, DType::BFloat16, DType::Float16};

TEST(quantizing_is_within_a_step_and_clears_the_padding) {
  for (const Format* format : {&kInt8, &kInt4}) {
    for (DType dtype : kDTypes) {
      const HeapTensor weight = random_tensor({19, 45}, dtype, Layout(random_below(2)));
      const Values original = values_of(weight);
      const double step = format == &kInt8 ? 1.0 / 127 : 2.0 / 15;
      in_every_configuration([&] {
        const PackedWeight result(*format, 19, 45);
        std::memset(result.packed.bytes(), 0xff, result.packed.numel());
        launch(QuantizeTask{result.packed, *format, weight});
        const Values padded = result.values(32, 64);
        for (int row = 0; row < 32; ++row) {
          for (int col = 0; col < 64; ++col) {
            const double value = padded[row * 64 + col];
            if (row >= 19) {
              CHECK(value == 0);
            } else if (col < 45) {
              CHECK(std::fabs(value - original[row * 45 + col]) < step);
            } else {
              CHECK(std::fabs(value) < 1 + step);
            }
          }
        }
      });
    }
  }
}

TEST(dequantizing_gives_the_matrix_or_the_indexed_rows) {
  constexpr int64_t kRows = 35, kCols = 70;
  for (const Format& format : kFormats) {
    const PackedWeight weight = random_weight(format, kRows, kCols);
    const Values values = weight.values(), wanted{34, 0, 16, 16};
    const HeapTensor index({4}, Int64);
    Expected whole, picked;
    for (double value : values) whole.add(value);
    for (int i = 0; i < 4 * kCols; ++i) picked.add(values[wanted[i / kCols] * kCols + i % kCols]);
    for (DType dtype : kDTypes) {
      const HeapTensor matrix({kRows, kCols}, dtype), rows({4, kCols}, dtype);
      expect_output(format.name, DequantizeTask{matrix, weight, nullptr, kRows}, whole);
      assign(index, wanted);
      expect_output(format.name, DequantizeTask{rows, weight, &index, kRows}, picked);
      for (double outside : {-1, 35}) {
        assign(index, {0, 1, outside, 2});
        CHECK_THROWS(InvalidArgument, "out of range",
                     launch(DequantizeTask{rows, weight, &index, kRows}));
      }
    }
  }
}

}  // namespace
}  // namespace rt::testing
