// Quantizing, dequantizing and multiplying, against the scalar definition of the formats.
#include <cstring>

#include "common/fused_tasks.h"
#include "common/quantized.h"
#include "cpu/caches.h"
#include "tensors.h"

namespace rt::testing {
namespace {

using namespace quantized;

constexpr DType kDTypes[] = {Float32, DType::BFloat16, DType::Float16};
constexpr int64_t kBlockSizes[] = {sizeof(Int8Block), sizeof(Int4Block)};

HeapTensor packed_from(const Tensor& weight, int64_t block_bytes) {
  const HeapTensor packed({panel_count(weight.size(0)), block_count(weight.size(1)), block_bytes},
                          UInt8);
  std::memset(packed.bytes(), 0xff, packed.numel());
  launch(QuantizeTask{packed, weight});
  return packed;
}

Values decoded(const Tensor& packed, int64_t rows, int64_t cols) {
  Values values;
  with_block_type(packed.size(2), [&]<class Block> {
    const Block* const matrix = reinterpret_cast<const Block*>(packed.bytes());
    for (int64_t i = 0; i < rows * cols; ++i) {
      values.push_back(weight_at(matrix, packed.size(1), i / cols, i % cols));
    }
  });
  return values;
}

TEST(quantizing_is_within_a_step_and_clears_the_padding) {
  for (int64_t block_bytes : kBlockSizes) {
    for (DType dtype : kDTypes) {
      const HeapTensor weight = random_tensor({19, 45}, dtype, Layout(random_below(2)));
      const Values original = values_of(weight);
      const double step = block_bytes == sizeof(Int8Block) ? 1.0 / 127 : 2.0 / 15;
      in_every_configuration([&] {
        const Values padded = decoded(packed_from(weight, block_bytes), 32, 64);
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
  for (int64_t block_bytes : kBlockSizes) {
    const HeapTensor packed = packed_from(random_tensor({kRows, kCols}, Float32), block_bytes);
    const Values values = decoded(packed, kRows, kCols), wanted{34, 0, 16, 16};
    const HeapTensor index({4}, Int64);
    Expected whole, picked;
    for (double value : values) whole.add(value);
    for (int i = 0; i < 4 * kCols; ++i) picked.add(values[wanted[i / kCols] * kCols + i % kCols]);
    for (DType dtype : kDTypes) {
      const HeapTensor matrix({kRows, kCols}, dtype), rows({4, kCols}, dtype);
      expect_output(describe(packed), DequantizeTask{matrix, packed, nullptr, kRows}, whole);
      assign(index, wanted);
      expect_output(describe(packed), DequantizeTask{rows, packed, &index, kRows}, picked);
      for (double outside : {-1, 35}) {
        assign(index, {0, 1, outside, 2});
        CHECK_THROWS(InvalidArgument, "out of range",
                     launch(DequantizeTask{rows, packed, &index, kRows}));
      }
    }
  }
}

// The input is integers that reach 127 * 256 in every row, so rounding them changes nothing.
void check_matmul(int64_t count, int64_t rows, int64_t cols, int64_t block_bytes, DType dtype) {
  const HeapTensor packed =
      packed_from(random_tensor({rows, cols}, Float32, Contiguous, 0.01), block_bytes);
  const HeapTensor input = random_tensor({count, cols}, dtype, Layout(random_below(2)), 32000, 1);
  const HeapTensor bias = random_tensor({rows}, dtype, random_below(2) ? Contiguous : Spaced),
                   out({count, rows}, dtype);
  Values x = values_of(input);
  for (int64_t i = 0; i < count; ++i) x[i * cols + random_below(cols)] = i % 2 ? 32512 : -32512;
  assign(input, x);
  const bool has_bias = random_below(2);
  const Values weights = decoded(packed, rows, cols), added = values_of(bias);
  Expected expected;
  for (int64_t i = 0; i < count * rows; ++i) {
    double sum = has_bias ? added[i % rows] : 0, scale = 1;
    for (int64_t k = 0; k < cols; ++k) {
      sum += x[i / rows * cols + k] * weights[i % rows * cols + k];
      scale += std::fabs(x[i / rows * cols + k]) * 0.02;
    }
    expected.add(sum, scale);
  }
  const QuantizedLayer layer{&packed, has_bias ? &bias : nullptr, rows};
  expect_output(message(describe(input), describe(packed), describe(bias)),
                FusedQuantizedMatmulTask{out, input, {&layer, 1}, nullptr, nullptr}, expected);
}

TEST(quantized_matmuls_are_exact_on_integers) {
  for (int64_t block_bytes : kBlockSizes) {
    for (int64_t count = 1; count <= 41; count += count < 17 ? 1 : 8) {
      check_matmul(count, 1 + random_below(50), 1 + random_below(100), block_bytes,
                   kDTypes[random_below(3)]);
    }
    // Several runs of blocks, on weights as they are stored and on unpacked ones.
    check_matmul(9, 33, 3100, block_bytes, Float32);
    check_matmul(35, 17, 3100, block_bytes, Float32);
    check_matmul(301, 20, 33, block_bytes, Float32);  // Several bands of rows.
  }
}

TEST(the_largest_codes_times_the_largest_integers_do_not_overflow) {
  const auto check = [](auto block, uint32_t codes, double largest) {
    std::ranges::fill(block.scales, rt::BFloat16(1.0f).bits);
    for (auto& words : block.words) std::ranges::fill(words, codes);
    const HeapTensor packed({1, 1, sizeof(block)}, UInt8);
    std::memcpy(packed.bytes(), &block, sizeof(block));
    for (int64_t count : {1, 2, 3, 40}) {
      const HeapTensor input({count, kBlockCols}, Float32), out({count, kPanelRows}, Float32);
      const double value = count == 2 ? -32512 : 32512;
      assign(input, Values(input.numel(), value));
      Expected expected;
      for (int64_t i = 0; i < out.numel(); ++i) expected.add(value * largest * kBlockCols);
      expect_output(describe(packed), QuantizedMatmulTask{out, input, packed, nullptr}, expected);
    }
  };
  check(Int8Block{}, 0x7f7f7f7f, 127);
  check(Int4Block{}, 0xffffffff, 15);
}

// The layers differ in format, and one is too narrow for every worker to have a strip.
TEST(a_rows_products_are_the_same_bits_in_any_batch_and_beside_any_layers) {
  constexpr int64_t kMostRows = 37, kCols = 810, kWidths[] = {70, 5, 200}, kWidth = 275;
  const HeapTensor input = random_tensor({kMostRows, kCols}, Float32);
  const HeapTensor residual = random_tensor({kMostRows, kWidth}, Float32);
  const HeapTensor alone({kMostRows, kWidth}, Float32);
  std::vector<HeapTensor> matrices;
  for (int64_t width : kWidths) {
    matrices.push_back(packed_from(random_tensor({width, kCols}, Float32), kBlockSizes[width % 2]));
  }
  std::vector<QuantizedLayer> layers;
  for (int i = 0; i < 3; ++i) layers.push_back({&matrices[i], nullptr, kWidths[i]});

  in_every_configuration([&] {
    for (int64_t row = 0; row < kMostRows; ++row) {
      for (int64_t column = 0; const QuantizedLayer& layer : layers) {
        const auto part = [&](const Tensor& x) {
          return x.narrow(0, row, 1).narrow(1, column, layer.width);
        };
        const Tensor added = part(residual);
        launch(FusedQuantizedMatmulTask{
            part(alone), input.narrow(0, row, 1), {&layer, 1}, &added, nullptr});
        column += layer.width;
      }
    }
    for (int64_t count = 1; count <= kMostRows; count += count < 17 ? 1 : 5) {
      const HeapTensor out({count, kWidth}, Float32);
      std::memset(out.bytes(), 0xff, out.numel() * sizeof(float));
      const Tensor added = residual.narrow(0, 0, count);
      launch(FusedQuantizedMatmulTask{out, input.narrow(0, 0, count), layers, &added, nullptr});
      CHECK(std::memcmp(out.bytes(), alone.bytes(), out.numel() * sizeof(float)) == 0);
    }
  });
}

TEST(quantized_matmuls_follow_the_cache_size) {
  const cpu::Caches usual = cpu::caches();
  for (int64_t bytes : {1 << 10, 64 << 10, 4 << 20}) {
    cpu::caches().l2_bytes = bytes;
    check_matmul(61, 70, 500, kBlockSizes[random_below(2)], Float32);
  }
  cpu::caches() = usual;
}

}  // namespace
}  // namespace rt::testing
