// The short vectors of positions that masks and mixtures of experts compute between their matmuls.
// The host works them out, which takes less time than a step in torch.
#include <cmath>

#include "graph/overloads.h"
#include "ops/invoke.h"
#include "ops/primitives.h"

namespace rt::graph {
namespace {

using namespace ops;

constexpr int64_t kLongestRange = 1 << 20, kLongestInput = 1 << 14, kExactInFloat = 1 << 24;

template <class T>
Tensor vector_on(Device& device, const std::vector<T>& values, DType dtype) {
  const Tensor out = Tensor::empty(device, {std::ssize(values)}, dtype);
  if (!values.empty()) device.copy_from_host(out.bytes(), values.data(), values.size() * sizeof(T));
  return out;
}

Result integer_range(const Call& call) {
  const int64_t start = call.integer(1), end = call.integer(2), step = call.integer(3);
  require_supported(start > INT32_MIN && end <= INT32_MAX && step <= INT32_MAX, "it is large");
  require_supported(step > 0 && end >= start, "it does not ascend");
  const int64_t count = (end - start + step - 1) / step;
  require_worthwhile(count <= kLongestRange, "the range is long");
  std::vector<int64_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = start + i * step;
  return vector_on(call.tensor(0).device(), values, DType::Int64);
}

// As floats, whose kernel leaves ties in torch's order.
Result sort_integers(const Call& call) {
  const Tensor& input = call.tensor(0);
  require_supported(input.rank() == 1 && input.numel() > 0, "the input is empty, or not a vector");
  require_worthwhile(input.numel() <= kLongestInput, "the input is long");
  std::vector<int64_t> values = integers_in(input);
  const std::vector<float> keys(values.begin(), values.end());
  std::ranges::sort(values);
  require_supported(values.front() >= -kExactInFloat && values.back() <= kExactInFloat,
                    "a value is large");
  return {vector_on(input.device(), values, DType::Int64),
          compute("argsort", {vector_on(input.device(), keys, DType::Float32)})};
}

// The bins are found with torch's own arithmetic, so that a value on an edge falls on the same
// side.
Result histogram(const Call& call) {
  const Tensor input = as_contiguous(call.tensor(0));
  const int64_t bins = call.integer(1);
  const float low = call.real(2), high = call.real(3);
  require_supported(bins > 0 && low < high && std::isfinite((high - low) * bins),
                    "the bins or their range are unusual");
  require_worthwhile(input.numel() <= kLongestInput && bins <= kLongestInput, "the input is long");
  std::vector<float> values(input.numel()), counts(bins);
  if (!values.empty())
    input.device().copy_to_host(values.data(), input.bytes(), values.size() * sizeof(float));
  for (float value : values) {
    if (value >= low && value <= high)
      ++counts[std::min(int64_t((value - low) * bins / (high - low)), bins - 1)];
  }
  return vector_on(input.device(), counts, DType::Float32);
}

}  // namespace

OpList position_ops() {
  // clang-format off
  return {
    {"integer_range", kAnyDType, "like: tensor, start: int, end: int, step: int", integer_range},
    {"sort_integers", only(DType::Int64), "input: tensor", sort_integers},
    {"histc", only(DType::Float32), "input: tensor, bins: int, min: number, max: number", histogram},
  };
  // clang-format on
}

}  // namespace rt::graph
