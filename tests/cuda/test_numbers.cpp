// The formulas here are those of torch's CUDA kernels, for which the CPU's are no reference.
#include "cpu_reference.h"

namespace rt::testing {
namespace {

constexpr double kNumber = 0.3;

float rounded(double value, DType dtype) {
  return with_type(dtype, [&]<class T> { return cast<float>(cast<T>(value)); });
}

template <class Formula>
void expect_formula(const std::string& what, const Tensor& x, const Tensor& out, Formula formula) {
  Values values = values_of(x);
  for (auto& value : values) value = formula(float(value));
  const HeapTensor wanted(x.shape(), out.dtype());
  assign(wanted, values);
  expect_same(what, wanted, out, kExact);
}

TEST(arithmetic_keeps_a_number_in_float32_and_multiplies_by_a_reciprocal) {
  for (DType dtype : kGpuFloats) {
    const HeapTensor x = sixteenths({600}, dtype);
    const Tensor moved = to_gpu(x);
    const Scalar number(kNumber);
    const auto expect = [&](const char* name, std::vector<ops::Value> operands, auto formula) {
      expect_formula(name, x, ops::compute(name, operands), formula);
    };
    expect("add", {moved, number}, [](float v) { return v + float(kNumber); });
    expect("sub", {moved, number}, [](float v) { return v - float(kNumber); });
    expect("rsub", {moved, number}, [](float v) { return float(kNumber) - v; });
    expect("mul", {number, moved}, [](float v) { return float(kNumber) * v; });
    expect("div", {moved, number}, [](float v) { return v * float(1 / kNumber); });
    expect("div", {number, moved}, [&](float v) { return rounded(kNumber, dtype) / v; });
    expect("remainder", {ops::compute("abs", {moved}), number},
           [&](float v) { return std::fmod(std::abs(v), rounded(kNumber, dtype)); });
    CHECK_THROWS(Unsupported, "reciprocal", ops::compute("floor_divide", {moved, number}));
  }
}

TEST(a_tensor_of_one_element_is_rounded_like_any_other) {
  const HeapTensor x = sixteenths({600}, DType::BFloat16), factor(Dims{}, Float32);
  assign(factor, {kNumber});
  expect_formula("mul", x, ops::compute("mul", {to_gpu(x), to_gpu(factor)}),
                 [](float v) { return v * rounded(kNumber, DType::BFloat16); });
}

TEST(a_comparison_rounds_its_number) {
  const HeapTensor x({1}, DType::BFloat16);
  assign(x, {kNumber});
  CHECK(values_of(to_host(ops::compute("eq", {to_gpu(x), Scalar(kNumber)})))[0] == 1);
}

TEST(the_power_of_a_half_is_a_square_root_in_float16_too) {
  const HeapTensor x({1}, DType::Float16);
  assign(x, {-INFINITY});
  CHECK(std::isnan(values_of(to_host(ops::compute("pow", {to_gpu(x), Scalar(0.5)})))[0]));
}

TEST(rounding_to_decimals_rounds_each_step) {
  const HeapTensor x = random_tensor({600}, DType::BFloat16, Contiguous, 4, 1.0 / 256);
  const ops::Result out = ops::invoke("round", {to_gpu(x)}, {{"decimals", Scalar(2)}});
  expect_formula("round", x, std::get<Tensor>(out.value),
                 [](float v) { return std::rint(rounded(v * 100, DType::BFloat16)) / 100; });
}

}  // namespace
}  // namespace rt::testing
