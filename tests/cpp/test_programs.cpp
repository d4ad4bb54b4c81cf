// Programs over rows.
#include <numeric>

#include "calls.h"
#include "ops/invoke.h"

namespace rt::testing {
namespace {

using Tensors = std::vector<Tensor>;
using Rows = std::vector<std::span<const double>>;  // One row of each input.

// `formula(rows, i)` is element i of the output's row. The inputs are about 1 in size.
void check_program(std::string_view program, const std::vector<HeapTensor>& inputs,
                   const Tensor& out, const std::function<double(const Rows&, int64_t)>& formula,
                   double scale = 4) {
  Dims shape = out.shape();
  std::string described(program);
  for (const Tensor& input : inputs) {
    shape = broadcast_shapes(shape, input.shape());
    described += "; " + describe(input);
  }
  std::vector<Values> values;
  for (const Tensor& input : inputs) values.push_back(values_of(input.expand(shape)));
  const int64_t cols = shape.empty() ? 1 : shape.back(), count = shape.product() / cols;
  Expected expected;
  for (int64_t row = 0; row < count; ++row) {
    Rows rows;
    for (const Values& input : values) rows.emplace_back(&input[row * cols], cols);
    for (int64_t i = 0; i < out.numel() / count; ++i) expected.add(formula(rows, i), scale);
  }
  expect_output(described, out, expected, [&] {
    run_into(out, "fused_rows", {Tensors(inputs.begin(), inputs.end()), program, {}});
  });
}

double mean_of(std::span<const double> row) {
  return std::accumulate(row.begin(), row.end(), 0.0) / row.size();
}

double mean_square_of(std::span<const double> row) {
  return std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / row.size();
}

TEST(program_chains_broadcast_operands_of_any_layout) {
  const auto formula = [](const Rows& x, int64_t i) {
    return std::tanh(x[0][i] * x[1][i] - 0.5 * x[2][i]) + x[0][i];
  };
  const char* chain = "mul x0 x1; sub t0 x2 0.5; tanh t1; add t2 x0 1";
  for (const Dims& shape : {Dims{1, 1, 1, 1}, {2, 3, 5, 7}, {2, 32, 3, 16}, {1, 2, 3, 2501}}) {
    for (Layout from : {Contiguous, ChannelsLast, PaddedRows, Spaced}) {
      for (Layout to : {Contiguous, ChannelsLast, Reversed, PaddedRows}) {
        Dims partial = shape;
        for (int64_t& size : partial) size = random_below(2) ? size : 1;
        check_program(chain,
                      {random_tensor(shape, Float32, from), random_tensor(partial, Float32),
                       random_tensor({shape[1], 1, 1}, Float32)},
                      HeapTensor(shape, Float32, to), formula);
      }
    }
  }
  for (DType dtype : kFloatDTypes) {
    for (const Dims& shape : {Dims{}, {5, 67}, {300, 64}}) {
      check_program(
          chain,
          {random_tensor(shape, dtype), random_tensor(shape, Int64), random_tensor({}, dtype)},
          HeapTensor(shape, dtype), formula);
    }
  }
}

TEST(program_takes_and_gives_masks) {
  const HeapTensor x = random_tensor({9, 21}, Float32), mask = random_tensor({21}, Bool);
  check_program(
      "where x1 -inf x0", {x, mask}, HeapTensor({9, 21}, Float32),
      [](const Rows& x, int64_t i) { return x[1][i] ? -INFINITY : x[0][i]; }, 0);
  check_program(
      "gt x0 0.25", {x}, HeapTensor({9, 21}, Bool),
      [](const Rows& x, int64_t i) { return x[0][i] > 0.25; }, 0);
}

TEST(program_rounds_where_it_says_so) {
  const HeapTensor x = random_tensor({3, 37}, Float32), out({3, 37}, Float32);
  check_program(
      "to_bfloat16 x0", {x}, out,
      [](const Rows& x, int64_t i) { return double(cast<rt::BFloat16>(x[0][i])); }, 0);
  check_program(
      "amax x0; to_float16 t0", {x}, out,
      [](const Rows& x, int64_t) { return double(cast<rt::Float16>(std::ranges::max(x[0]))); }, 0);
}

TEST(program_steps_along_rows) {
  for (DType dtype : {Float32, Float64, DType::BFloat16}) {
    for (const Dims& shape : {Dims{2}, {2, 3, 6}, {37, 128}, {3, 1, 70}, {2, 1030}}) {
      const int64_t n = shape[shape.size() - 1];
      const Layout layout = std::array{Contiguous, Transposed, PaddedRows}[random_below(3)];
      const HeapTensor x = random_tensor(shape, dtype, layout), w = random_tensor({n}, dtype);
      const HeapTensor out(shape, dtype, random_below(2) ? Contiguous : layout);
      for (const char* norm : {"square x0; mean t0; add t1 0.5 1; rsqrt t2; mul x0 t3; mul t4 x1",
                               "rms_norm x0 0.5; mul t0 x1"}) {
        check_program(norm, {x, w}, out, [](const Rows& x, int64_t i) {
          return x[0][i] / std::sqrt(mean_square_of(x[0]) + 0.5) * x[1][i];
        });
      }
      check_program("layer_norm x0 1e-1", {x}, out, [](const Rows& x, int64_t i) {
        const double mean = mean_of(x[0]);
        return (x[0][i] - mean) / std::sqrt(mean_square_of(x[0]) - mean * mean + 0.1);
      });
      check_program("rotate_half x0; mul t0 x1", {x, w}, out, [n](const Rows& x, int64_t i) {
        return (i < n / 2 ? -x[0][i + n / 2] : x[0][i - n / 2]) * x[1][i];
      });
      Dims narrow = shape;
      narrow.back() = 1;
      check_program(
          "amax x0; amin x0; sub t0 t1 1; sum x0; add t2 t3 1", {x},
          HeapTensor(narrow, dtype, Spaced),
          [n](const Rows& x, int64_t) {
            return std::ranges::max(x[0]) - std::ranges::min(x[0]) + n * mean_of(x[0]);
          },
          n);
    }
  }
}

TEST(program_sums_a_repeated_element_as_often_as_the_shape_says) {
  const HeapTensor x({2, 1}, Float32);
  assign(x, {1, 2});
  const std::string_view program = "sum x0; sum x1; add t0 t1 10";
  CHECK(values_of(ops::compute("fused_rows", {Tensors{x.expand({2, 5}), x}, program})) ==
        Values{15, 30});
}

TEST(program_has_several_outputs) {
  for (int64_t n : {3, 64}) {
    const HeapTensor x = random_tensor({40, n}, Float32, Contiguous, 8, 1);
    const HeapTensor doubled({40, n}, Float32), again({40, n}, Float32), largest({40, 1}, Float32);
    const Values values = values_of(x);
    Expected expected;
    Values twice, maxima;
    for (double value : values) twice.push_back(2 * value), expected.add(4 * value * value);
    for (auto row = twice.begin(); row != twice.end(); row += n) {
      maxima.push_back(*std::max_element(row, row + n));
    }
    const HeapTensor out({40, n}, Float32);
    expect_output(describe(x), out, expected, [&] {
      run_into(out, "fused_rows",
               {Tensors{x}, std::string_view("mul x0 2; amax t0; square t0 -> t2 t0 t1 t0"),
                Tensors{doubled, largest, again}});
      CHECK(values_of(doubled) == twice && values_of(again) == twice &&
            values_of(largest) == maxima);
    });
  }
}

TEST(program_errors_name_the_cause) {
  const HeapTensor x = random_tensor({2, 3}, Float32);
  const auto run = [&](std::string_view text) {
    return ops::compute("fused_rows", {Tensors{x}, text});
  };
  CHECK_THROWS(InvalidArgument, "no steps", run(""));
  CHECK_THROWS(InvalidArgument, "is empty", run("neg x0; "));
  CHECK_THROWS(InvalidArgument, "no step named 'cosine'", run("cosine x0"));
  CHECK_THROWS(InvalidArgument, "no step named 'bitwise_not'", run("bitwise_not x0"));
  CHECK_THROWS(InvalidArgument, "add takes 3 arguments, not 2", run("add x0 1"));
  CHECK_THROWS(InvalidArgument, "'t0' is neither", run("neg t0"));
  CHECK_THROWS(InvalidArgument, "'x16' is neither", run("neg x16"));
  CHECK_THROWS(InvalidArgument, "'1.5f' is not a value", run("mul x0 1.5f"));
  CHECK_THROWS(InvalidArgument, "number of inputs", run("mul x0 x1"));
  CHECK_THROWS(InvalidArgument, "outputs must be steps", run("neg x0 -> x0"));
  CHECK_THROWS(InvalidArgument, "epsilon must be a number", run("rms_norm x0 x0"));
  CHECK_THROWS(InvalidArgument, "even length", run("rotate_half x0"));
  std::string many = "neg x0";
  for (int i = 0; i < 64; ++i) many += "; neg x0";
  CHECK_THROWS(InvalidArgument, "more than 64 steps", run(many));
  CHECK_THROWS(InvalidArgument, "another shape",
               run_into(HeapTensor({2, 1}, Float32), "fused_rows",
                        {Tensors{x}, std::string_view("neg x0"), {}}));
}

}  // namespace
}  // namespace rt::testing
