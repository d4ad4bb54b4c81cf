// Reductions, softmax, norms and scans.
#include "cpu_reference.h"

namespace rt::testing {
namespace {

// Teams of one thread, part of a warp, a warp and a block; packed and not; one segment and several.
const std::pair<Dims, Dims> kReductions[] = {
    {{1}, {0}},       {{300, 3}, {1}},    {{70, 32}, {1}},      {{9, 768}, {1}},
    {{3, 1001}, {1}}, {{2, 8200}, {1}},   {{70'000}, {0}},      {{20'003}, {0}},
    {{5, 40}, {0}},   {{130, 72}, {0}},   {{77, 37}, {0}},      {{2100, 16}, {0}},
    {{3001, 3}, {0}}, {{3, 20, 48}, {1}}, {{6, 5, 64}, {0, 2}}, {{4, 1, 16}, {1}},
};

TEST(sums_are_exact_in_every_geometry) {
  for (const auto& [shape, dims] : kReductions) {
    for (DType dtype : kGpuFloats) {
      expect_same("sum", {sixteenths(shape, dtype), dims}, kExact, {{"dtype", Float32}});
    }
    expect_same("sum", {sixteenths(shape, Float32), dims}, kExact, {}, 1);
    for (Layout layout : {Reversed, PaddedRows, Spaced}) {
      expect_same("sum", {sixteenths(shape, Float32, layout), dims}, kExact);
    }
  }
  expect_same("sum", {sixteenths({1, 64}, Float32).expand({50, 64}), Dims{0}}, kExact);
}

TEST(every_reduction_agrees) {
  const std::pair<Dims, Dims> cases[] = {
      {{5, 264}, {1}}, {{5, 67}, {1}}, {{40, 24}, {0}}, {{2100, 8}, {0}}, {{17'000}, {0}}};
  for (const auto& [shape, dims] : cases) {
    for (DType dtype : kGpuFloats) {
      const HeapTensor x = sixteenths(shape, dtype);
      for (const char* name : {"amin", "amax"}) expect_same(name, {x, dims}, kExact);
      for (const char* name : {"mean", "var", "std"}) expect_same(name, {x, dims}, 0);
      for (double order : {0.0, 1.0, 2.0, 3.0, double(INFINITY)}) {
        expect_same("vector_norm", {x, Scalar(order), dims}, 0);
      }
      Values factors(x.numel(), 1);
      for (int i = 0; i < 10; ++i) factors[random_below(x.numel())] = i % 2 ? 2 : -0.25;
      assign(x, factors);
      expect_same("prod", {x, dims}, kExact);
      factors[random_below(x.numel())] = 0;
      assign(x, factors);
      expect_same("all", {x, dims}, kExact);
      expect_same("any", {ops::compute("eq", {x, Scalar(0)}), dims}, kExact);
    }
  }
}

TEST(a_product_in_range_never_overflows_on_the_way) {
  for (const Dims& shape : {Dims{80}, Dims{17'000}, Dims{2100, 8}}) {
    const HeapTensor x = sixteenths(shape, Float32);
    Values factors(x.numel());
    const int64_t width = x.numel() / shape[0];
    for (int64_t i = 0; i < x.numel(); ++i) factors[i] = i / width % 2 ? 0x1p100 : 0x1p-100;
    assign(x, factors);
    expect_same("prod", {x, Dims{0}}, kExact);
  }
}

TEST(extremes_are_located_at_their_first_place_and_nan_wins) {
  for (const auto& [shape, dims] : kReductions) {
    for (DType dtype : {Float32, DType::BFloat16}) {
      const HeapTensor x = sixteenths(shape, dtype);
      expect_same("max", {x, Scalar(dims[0])}, kExact);
      Values values = values_of(x);
      values[values.size() * 7 / 8] = values.back() = NAN;
      assign(x, values);
      expect_same("min", {x, Scalar(dims[0])}, kExact);
    }
  }
  const HeapTensor lowest({2, 300}, Float32);
  assign(lowest, Values(600, -INFINITY));
  expect_same("max", {lowest, Scalar(1)}, kExact);
  expect_same("argmax", {sixteenths({30, 50}, DType::Float16, Transposed)}, kExact);
}

TEST(a_long_sum_and_a_variance_far_from_zero_stay_accurate) {
  const HeapTensor x({1 << 20}, Float32);
  assign(x, Values(x.numel(), 0.1));
  CHECK(std::abs(values_of(to_host(ops::compute("mean", {to_gpu(x)})))[0] - 0.1) < 1e-6);
  const Tensor far = ops::compute("add", {sixteenths({40'000}, Float32), Scalar(1e5)});
  expect_same("var", {far}, 0);
  far.data<float>()[0] = 0;
  expect_same("var", {far}, 0);
}

// [outer, n, inner]. The last three lines are too long for their team's registers.
const Dims kLines[] = {{1, 1, 1},   {70, 8, 1},   {33, 13, 1},    {9, 128, 1},
                       {3, 768, 1}, {2, 1001, 1}, {2, 4104, 1},   {2, 5, 37},
                       {3, 70, 2},  {1, 1100, 9}, {1, 16'401, 1}, {1, 32'776, 1}};

TEST(softmax_agrees_along_any_dimension) {
  for (const Dims& shape : kLines) {
    for (DType dtype : kGpuFloats) {
      const HeapTensor x = sixteenths(shape, dtype);
      expect_same("softmax", {x, Scalar(1)}, 0);
      expect_same("log_softmax", {x, Scalar(1)}, 1);
    }
  }
  for (int shift : {0, 1}) {
    expect_same("softmax", {sixteenths({5, 136}, DType::BFloat16), Scalar(1), Float32}, 0, {},
                shift);
  }
}

TEST(softmax_keeps_masked_and_broken_rows_to_themselves) {
  const HeapTensor x({5, 4}, Float32);
  const double no = -INFINITY;
  assign(x, {no, no, no, no, 1, no, 2, no, 1, NAN, 2, 3, 1, INFINITY, 2, 3, 9e3, -9e3, 9e3, 0});
  for (const char* name : {"softmax", "log_softmax"}) expect_same(name, {x, Scalar(1)}, 1);
}

TEST(norms_agree_with_and_without_parameters) {
  for (const Dims& shape : kLines) {
    if (shape[2] > 1) continue;
    for (DType dtype : kGpuFloats) {
      const Dims row{shape[1]};
      const HeapTensor x = sixteenths({shape[0], shape[1]}, dtype);
      expect_same("layer_norm", {x, row, sixteenths(row, dtype), sixteenths(row, dtype)}, 4);
      expect_same("rms_norm", {x, row, sixteenths(row, dtype)}, 0);
    }
  }
  const Tensor far = ops::compute("add", {sixteenths({6, 64}, Float32), Scalar(1000)});
  for (int shift : {0, 1}) expect_same("layer_norm", {far, Dims{64}}, 1, {}, shift);
}

TEST(scans_agree_along_any_dimension) {
  for (const Dims& shape : kLines) {
    for (DType dtype : kGpuFloats) {
      const HeapTensor x = sixteenths(shape, dtype);
      expect_same("cumsum", {x, Scalar(1)}, kExact);
      Values signs = values_of(x);
      for (double& value : signs) value = value < 0 ? -1 : 1;
      signs[signs.size() / 3] = 2;
      assign(x, signs);
      expect_same("cumprod", {x, Scalar(1)}, kExact);
    }
  }
}

}  // namespace
}  // namespace rt::testing
