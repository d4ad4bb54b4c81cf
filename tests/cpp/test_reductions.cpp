// The kernels that run along one or more dimensions: reduce, locate, scan, softmax and norm.
#include "tensors.h"

namespace rt::testing {
namespace {

using enum ReduceOp;

// [outer, n, inner] shapes, for vectors along n, across inner and across outer, with tails.
const Dims kSmallShapes[] = {{1, 1, 1},  {3, 7, 1}, {70, 5, 1},  {5, 67, 1}, {33, 130, 1},
                             {2, 19, 3}, {3, 1, 9}, {2, 70, 17}, {2, 9, 131}};
// These cross the blocks and strips, and have work for many threads.
const Dims kLargeShapes[] = {
    {2, 20'011, 1}, {9001, 5, 1}, {131, 515, 1}, {2, 19, 1031}, {1, 1100, 37}};

template <class Body>
void for_each_shape_and_dtype(std::initializer_list<DType> dtypes, const Body& body) {
  for (DType dtype : dtypes) {
    for (const Dims& shape : kSmallShapes) body(shape, dtype);
  }
  for (const Dims& shape : kLargeShapes) body(shape, *dtypes.begin());
}

// Replaces each line along dimension 1 by `transform(line)`, which keeps its length or gives one.
Expected along_lines(const Tensor& input, const std::function<Expected(const Values&)>& transform) {
  const int64_t outer = input.size(0), count = input.size(1), inner = input.size(2);
  const Values all = values_of(input.transpose(1, 2));
  std::vector<Expected> lines;
  for (auto line = all.begin(); line != all.end(); line += count) {
    lines.push_back(transform(Values(line, line + count)));
  }
  Expected expected;
  for (int64_t o = 0; o < outer; ++o) {
    for (size_t n = 0; n < lines[0].values.size(); ++n) {
      for (int64_t i = o * inner; i < (o + 1) * inner; ++i) {
        expected.add(lines[i].values[n], lines[i].scales[n]);
      }
    }
  }
  return expected;
}

// Factors whose products are exact, and neither overflow nor vanish.
HeapTensor random_factors(const Dims& shape, DType dtype, Layout layout = Contiguous) {
  Values values(shape.product());
  for (double& value : values) {
    value = (random_below(2) ? 1 : -1) * (random_below(shape.product()) < 8 ? 2 : 1);
  }
  HeapTensor tensor(shape, dtype, layout);
  assign(tensor, values);
  return tensor;
}

// In long double, so that a long sum is a fair reference for float64.
Expected reduced(ReduceOp op, const Values& line, double center = 0) {
  long double total = op == Product ? 1 : op == Min || op == Max ? line[0] : 0, scale = 0;
  for (double x : line) {
    if (op == AbsSum || op == AbsMax) x = std::fabs(x);
    if (op == SquareSum) x = (x - center) * (x - center);
    if (op == Product) {
      total *= x;
    } else if (op == Min || op == Max || op == AbsMax) {
      if (std::isnan(x) || (op == Min ? x < total : x > total)) total = x;
    } else {
      total += x;
      scale += std::fabs(x);
    }
  }
  return {{double(total)}, {double(scale)}};
}

void check_reduce(ReduceOp op, const Tensor& input) {
  const HeapTensor out({input.size(0), 1, input.size(2)}, input.dtype());
  expect_output(message("operation ", int(op), " of ", describe(input)),
                ReduceTask{op, widened(input.dtype()), out, input},
                along_lines(input, [&](const Values& line) { return reduced(op, line); }));
}

TEST(reduce_computes_every_operation) {
  for_each_shape_and_dtype({Float32, Float64, DType::BFloat16, DType::Float16, Int64, Int32, Bool},
                           [](const Dims& shape, DType dtype) {
                             const HeapTensor input = random_tensor(shape, dtype, Contiguous, 9);
                             for (ReduceOp op : {Min, Max}) check_reduce(op, input);
                             if (dtype < Int64) return;
                             check_reduce(Sum, input);
                             check_reduce(Product, random_factors(shape, dtype));
                             if (!is_float(dtype)) return;
                             for (ReduceOp op : {AbsSum, AbsMax, SquareSum})
                               check_reduce(op, input);
                           });
}

TEST(reduce_follows_any_strides) {
  for (Layout layout : {Transposed, Reversed, PaddedRows, Spaced}) {
    for (const Dims& shape : kSmallShapes) check_reduce(Sum, random_tensor(shape, Float32, layout));
  }
  check_reduce(Sum, random_tensor({3, 1, 21}, Float32).expand({3, 40, 21}));
  check_reduce(Sum, random_tensor({1, 270'001, 1}, Float32));
}

TEST(reduce_takes_a_deviation_over_several_dimensions) {
  for (const Dims& shape : {Dims{3, 5, 7, 2}, Dims{5, 19, 3, 33}, Dims{7, 3, 61, 67}}) {
    for (Layout layout : {Contiguous, ChannelsLast, PaddedRows}) {
      const HeapTensor input = random_tensor(shape, Float32, layout);
      const HeapTensor center = random_tensor({1, shape[1], 1, 1}, Float32);
      Expected expected;
      for (int64_t channel = 0; channel < shape[1]; ++channel) {
        const Values line = values_of(input.select(1, channel));
        const double squares = reduced(SquareSum, line, center.data<float>()[channel]).values[0];
        expected.add(std::sqrt(squares / 7), std::sqrt(squares / 7));
      }
      const HeapTensor out(center.shape(), Float32);
      expect_output(describe(input), ReduceTask{SquareSum, Float32, out, input, &center, 7, true},
                    expected);
    }
  }
}

TEST(reduce_and_locate_find_the_first_maximum_or_nan) {
  for_each_shape_and_dtype(
      {Float32, Float64, DType::Float16, Int64, Int32, Bool}, [](const Dims& shape, DType dtype) {
        for (Layout layout : {Contiguous, Reversed}) {
          const HeapTensor input = random_tensor(shape, dtype, layout, shape[1] / 2 + 1, 1);
          Values x = values_of(input);
          for (int i = 0; is_float(dtype) && i < 2; ++i) x[random_below(x.size())] = NAN;
          assign(input, x);
          check_reduce(Max, input);

          const HeapTensor largest({shape[0], 1, shape[2]}, dtype), out(largest.shape(), Int64);
          launch(ReduceTask{Max, widened(dtype), largest, input});
          const auto first_largest = [](const Values& line) {
            const auto below = [](double a, double b) { return !std::isnan(a) && !(a >= b); };
            return Expected{{double(std::ranges::max_element(line, below) - line.begin())}, {0}};
          };
          expect_output(describe(input), LocateTask{out.select(1, 0), input, largest.select(1, 0)},
                        along_lines(input, first_largest));
        }
      });
}

TEST(scan_keeps_running_sums_and_products) {
  for_each_shape_and_dtype(
      {Float32, Float64, DType::BFloat16, Int64, Int32}, [](const Dims& shape, DType dtype) {
        for (ReduceOp op : {Sum, Product}) {
          const HeapTensor input = op == Sum ? random_tensor(shape, dtype, Contiguous, 9, 1.0 / 64)
                                             : random_factors(shape, dtype);
          const auto running = [&](const Values& line) {
            Expected totals;
            double total = op == Product;
            for (double x : line) totals.add(total = op == Sum ? total + x : total * x);
            return totals;
          };
          const HeapTensor out(shape, is_float(dtype) ? dtype : Int64);
          expect_output(describe(input), ScanTask{op, out, input}, along_lines(input, running));
        }
      });
}

Expected softmax(const Values& line, bool logarithm) {
  const double largest = std::ranges::max(line);
  long double total = 0;
  for (double x : line) total += std::exp(x - largest);
  Expected expected;
  for (double x : line) {
    const double power = std::exp(x - largest) / total, log = x - largest - std::log(total);
    // The rounding of x - largest is a relative error in its exponential.
    expected.add(logarithm ? log : power, std::isinf(x) ? 0 : (1 - log) * (logarithm ? 1 : power));
  }
  return expected;
}

TEST(softmax_handles_large_and_masked_scores) {
  for_each_shape_and_dtype(
      {Float32, Float64, DType::BFloat16, DType::Float16}, [](const Dims& shape, DType dtype) {
        const HeapTensor input = random_tensor(shape, dtype, Contiguous, 8), out(shape, dtype);
        Values scores = values_of(input);
        for (double& score : scores) score += 1000;
        scores[random_below(scores.size())] = -INFINITY;
        assign(input, scores);
        for (bool logarithm : {false, true}) {
          expect_output(describe(input), SoftmaxTask{out, input, logarithm},
                        along_lines(input, [&](const Values& x) { return softmax(x, logarithm); }));
        }
      });
}

void check_norm(const Tensor& input, const Tensor* weight, const Tensor* bias, bool centered) {
  constexpr double kEpsilon = 1e-3;
  const int64_t count = input.size(1);
  const Values w = weight ? values_of(*weight) : Values(count, 1);
  const Values b = bias ? values_of(*bias) : Values(count, 0);
  const auto normalized = [&](const Values& row) {
    const double mean = centered ? reduced(Sum, row).values[0] / count : 0;
    const double deviation = std::sqrt(reduced(SquareSum, row, mean).values[0] / count + kEpsilon);
    Expected expected;
    for (int64_t i = 0; i < count; ++i) {
      expected.add((row[i] - mean) / deviation * w[i] + b[i], 1 / deviation + std::fabs(b[i]));
    }
    return expected;
  };
  const HeapTensor out(input.shape(), input.dtype());
  expect_output(describe(input), NormTask{out, input, weight, bias, kEpsilon, centered},
                along_lines(input.unsqueeze(2), normalized));
}

TEST(norm_scales_rows_with_any_of_its_parameters) {
  for (DType dtype : kFloatDTypes) {
    for (int64_t count : {1, 7, 16, 67, 129}) {
      const HeapTensor input = random_tensor({3, count}, dtype);
      const HeapTensor weight = random_tensor({count}, dtype), bias = random_tensor({count}, dtype);
      for (int given = 0; given < 8; ++given) {
        check_norm(input, given & 1 ? &weight : nullptr, given & 2 ? &bias : nullptr, given & 4);
      }
    }
  }
  const HeapTensor weight = random_tensor({385}, DType::BFloat16);
  check_norm(random_tensor({203, 385}, DType::BFloat16), &weight, &weight, true);
  check_norm(random_tensor({3, 20'011}, Float32), nullptr, nullptr, true);
}

}  // namespace
}  // namespace rt::testing
