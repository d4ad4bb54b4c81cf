// Quantized matmuls on every integer dot product that the processor has.
#include <cstring>
#include <optional>

#include "cpu/precision.h"
#include "cpu/processor.h"
#include "packed_matrices.h"

namespace rt::testing {
namespace {

using namespace quantized;

constexpr DType kDTypes[] = {Float32, DType::BFloat16, DType::Float16};
// Such a matrix is just large enough for 8-bit inputs.
constexpr int64_t kLargeRows = 81, kLargeCols = 810;
constexpr double kLargest8 = 127, kLargest16 = 127 * 256;

// Calls `body` on the processor as it is, and then with fewer and fewer of its extensions.
void with_each_extension(const std::function<void()>& body) {
  cpu::Processor& processor = cpu::processor();
  const struct Restore {
    cpu::Processor detected = cpu::processor();
    ~Restore() { cpu::processor() = detected; }
  } restore;
  body();
  if (std::exchange(processor.i8mm, false)) body();
  bool had_any = false;
  for (bool* has : {&processor.dotprod, &processor.avx_vnni, &processor.avx512_vnni}) {
    had_any |= std::exchange(*has, false);
  }
  if (had_any) body();
}

// Each block holds multiples of 1/2 or of 1 that reach `largest` times that, so rounding changes
// nothing. Some also hold an outlier, if the dtype has room for one.
HeapTensor exact_input(int64_t count, int64_t cols, DType dtype, double largest) {
  const HeapTensor input = random_tensor({count, cols}, dtype, Layout(random_below(2)), largest, 1);
  Values x = values_of(input);
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t left = 0; left < cols; left += kBlockCols) {
      const std::span block(&x[row * cols + left], std::min<int64_t>(kBlockCols, cols - left));
      const int64_t top = random_below(block.size());
      block[top] = random_below(2) ? largest : -largest;
      const double step = random_below(2) ? 0.5 : 1;
      for (double& value : block) value *= step;
      if (dtype != DType::Float16 && block.size() == kBlockCols && random_below(cols / 8) == 0) {
        block[(top + 1 + random_below(kBlockCols - 1)) % kBlockCols] = largest * 0x1p13;
      }
    }
  }
  assign(input, x);
  return input;
}

void check_matmul(int64_t count, const PackedWeight& weight, DType dtype,
                  double largest = kLargest8) {
  const int64_t rows = weight.rows, cols = weight.cols;
  const HeapTensor input = exact_input(count, cols, dtype, largest);
  const HeapTensor bias = random_tensor({rows}, dtype, random_below(2) ? Contiguous : Spaced),
                   out({count, rows}, dtype);
  const bool has_bias = random_below(2);
  const Values x = values_of(input), weights = weight.values(), added = values_of(bias);
  Expected expected;
  for (int64_t row = 0; row < count; ++row) {
    const double* const values = &x[row * cols];
    double scale = 1;
    for (int64_t k = 0; k < cols; ++k) scale += std::fabs(values[k]);
    for (int64_t column = 0; column < rows; ++column) {
      const double* const factors = &weights[column * cols];
      double sum = has_bias ? added[column] : 0;
      for (int64_t k = 0; k < cols; ++k) sum += values[k] * factors[k];
      expected.add(sum, scale);
    }
  }
  const QuantizedLayer layer{weight, has_bias ? &bias : nullptr, rows};
  with_each_extension([&] {
    expect_output(message(describe(input), weight.format.name, "; ", describe(bias)),
                  FusedQuantizedMatmulTask{out, input, {&layer, 1}, nullptr, nullptr}, expected);
  });
}

TEST(quantized_matmuls_are_exact_on_16_bit_integers) {
  for (const Format* format : {&kInt8, &kInt4}) {
    for (int64_t count = 1; count <= 41; count += count < 17 ? 1 : 8) {
      const DType dtype = kDTypes[random_below(3)];
      check_matmul(count, random_weight(*format, 1 + random_below(50), 1 + random_below(100)),
                   dtype, dtype == Float32 ? kLargest16 : kLargest8);
    }
    // Several runs of blocks, on weights as they are stored and on unpacked ones.
    for (int64_t count : {9, 35}) {
      check_matmul(count, random_weight(*format, 17, 3100), Float32, kLargest16);
    }
    check_matmul(301, random_weight(*format, 20, 33), Float32);  // Several bands of rows.
  }
}

TEST(quantized_matmuls_are_exact_on_8_bit_integers) {
  for (const Format* format : {&kInt8, &kInt4}) {
    const PackedWeight weight = random_weight(*format, kLargeRows, kLargeCols);
    for (int64_t count : {1, 2, 3, 4, 5, 6, 7, 8, 11, 41}) {
      check_matmul(count, weight, kDTypes[count % 3]);
    }
  }
}

TEST(quantized_matmuls_take_every_format) {
  for (const Format& format : std::span(kFormats).subspan(2)) {
    for (int64_t count : {1, 5, 35}) check_matmul(count, random_weight(format, 37, 70), Float32);
    check_matmul(5, random_weight(format, kLargeRows, kLargeCols), Float32);
  }
}

TEST(the_largest_codes_times_the_largest_integers_do_not_overflow) {
  for (const auto& [format, codes, value] :
       {std::tuple(&kInt8, ~0u, 127), {&kInt8, 0, -128}, {&kInt4, ~0u, 15}}) {
    for (int64_t rows : {16, 2048}) {
      const PackedWeight weight(*format, rows, kBlockCols);
      weight.fill([word = codes] { return word; }, [](bool is_offset) { return !is_offset; });
      for (int64_t count : {1, 6, 33}) {
        const HeapTensor input({count, kBlockCols}, Float32), out({count, rows}, Float32);
        const double x = count == 6 ? -kLargest16 : kLargest16, sum = x * value * kBlockCols;
        assign(input, Values(input.numel(), x));
        const Expected expected{Values(out.numel(), sum), Values(out.numel(), std::fabs(sum))};
        with_each_extension([&] {
          expect_output(weight.format.name, QuantizedMatmulTask{out, input, weight, nullptr},
                        expected);
        });
      }
    }
  }
}

Values product(const PackedWeight& weight, const Tensor& input) {
  const HeapTensor out({input.size(0), weight.rows}, Float32);
  launch(QuantizedMatmulTask{out, input, weight, nullptr});
  return values_of(out);
}

TEST(inputs_have_8_bits_where_that_pays_and_every_dot_product_gives_the_same_bits) {
  const HeapTensor input = random_tensor({5, kLargeCols}, Float32);
  const std::string usual = cpu::instruction_set();
  for (const Format* format : {&kInt8, &kInt4}) {
    for (const auto& [rows, count] : {std::pair(kLargeRows, 5), {kLargeRows, 4}, {80, 5}}) {
      const PackedWeight weight = random_weight(*format, rows, kLargeCols);
      const Tensor x = input.narrow(0, 0, count);
      for (const std::string& name : cpu::instruction_sets()) {
        cpu::select_instruction_set(name);
        std::optional<Values> wide, narrow;
        const bool is_large = rows == kLargeRows, is_many = count == 5;
        with_each_extension([&] {
          const Values usually = product(weight, x);
          const cpu::WideInputs only_wide;
          if (!wide) wide = product(weight, x);
          CHECK(product(weight, x) == wide);
          if (!narrow) narrow = usually;
          CHECK(usually == narrow || usually == wide);

          const cpu::Processor& has = cpu::processor();
          const bool has_bytes = name == "avx2" ? has.avx_vnni : has.avx512_vnni || has.dotprod;
          const bool pays =
              is_large && name != "baseline" && (format == &kInt4 || (is_many && has_bytes));
          CHECK((usually != wide) == pays);
        });
      }
    }
  }
  cpu::select_instruction_set(usual);
}

// The layers differ in format and in their inputs' bits. One is too narrow for every worker to have
// a strip. Up to four rows, the last would take 16-bit inputs.
TEST(a_rows_products_are_the_same_bits_in_any_batch_and_beside_any_layers) {
  constexpr int64_t kMostRows = 37, kWidth = 2 * kLargeRows + 5;
  const PackedWeight weights[] = {random_weight(kInt4, kLargeRows, kLargeCols),
                                  random_weight(kInt4, 5, kLargeCols),
                                  random_weight(kInt8, kLargeRows, kLargeCols)};
  const HeapTensor input = random_tensor({kMostRows, kLargeCols}, Float32);
  for (int64_t i = 0; i < input.numel(); i += 331) input.data<float>()[i] *= 100;
  const HeapTensor residual = random_tensor({kMostRows, kWidth}, Float32);
  const HeapTensor apart({kMostRows, kWidth}, Float32);
  std::vector<QuantizedLayer> layers;
  for (const PackedWeight& weight : weights) layers.push_back({weight, nullptr, weight.rows});

  in_every_configuration([&] {
    for (int64_t first = 0; first < kMostRows; first += 5) {
      for (int64_t column = 0; const QuantizedLayer& layer : layers) {
        const auto rows_of = [&](const Tensor& x) {
          return x.narrow(0, std::min(first, kMostRows - 5), 5);
        };
        const Tensor added = rows_of(residual).narrow(1, column, layer.width);
        launch(FusedQuantizedMatmulTask{rows_of(apart).narrow(1, column, layer.width),
                                        rows_of(input),
                                        {&layer, 1},
                                        &added,
                                        nullptr});
        column += layer.width;
      }
    }
    for (int64_t count : {1, 2, 6, 9, 17, 37}) {
      const HeapTensor out({count, kWidth}, Float32);
      std::memset(out.bytes(), 0xff, out.numel() * sizeof(float));
      const Tensor added = residual.narrow(0, 0, count);
      launch(FusedQuantizedMatmulTask{out, input.narrow(0, 0, count), layers, &added, nullptr});
      const int64_t compared = count > 4 ? kWidth : kWidth - kLargeRows;
      CHECK(values_of(out.narrow(1, 0, compared)) ==
            values_of(apart.narrow(0, 0, count).narrow(1, 0, compared)));
    }
  });
}

// So wide that a worker's first job is done in parts. int4 takes inputs as it does in a batch.
TEST(a_wide_row_is_the_same_bits_as_in_a_batch_whatever_its_outliers) {
  constexpr int64_t kWidth = 9001, kCols = 300;
  for (const Format* format : {&kInt4, &kFormats[4]}) {
    const PackedWeight weight = random_weight(*format, kWidth, kCols);
    const HeapTensor input = random_tensor({2, kCols}, Float32);
    for (int64_t outliers = 0; outliers < 4; ++outliers) {
      if (outliers) input.data<float>()[70 * outliers] = 1000 + outliers / 7.0;
      Values expected = product(weight, input);
      expected.resize(kWidth);
      CHECK(product(weight, input.narrow(0, 0, 1)) == expected);
    }
  }
}

TEST(a_gated_pair_is_the_product_of_its_layers) {
  const PackedWeight gate = random_weight(kInt4, 45, 70), up = random_weight(kInt8, 45, 70);
  const QuantizedLayer layers[] = {{gate, nullptr, 45}, {up, nullptr, 45}};
  for (int64_t count : {1, 41}) {
    const HeapTensor input = random_tensor({count, 70}, Float32), out({count, 45}, Float32);
    in_every_configuration([&] {
      launch(FusedQuantizedMatmulTask{out, input, layers, nullptr, nullptr, true});
      Values expected = product(gate, input);
      const Values second = product(up, input);
      for (size_t i = 0; i < expected.size(); ++i) expected[i] = float(expected[i] * second[i]);
      CHECK(values_of(out) == expected);
    });
  }
}

}  // namespace
}  // namespace rt::testing
