// The integer arithmetic that graphs with dynamic shapes do between their operations.
#include <numeric>

#include "graph/overloads.h"
#include "ops/primitives.h"

namespace rt::graph {
namespace {

using namespace ops;

// Python's integers do not overflow: leave it the large ones.
int64_t small_integer(const Call& call, int index) {
  const int64_t value = call.integer(index);
  require_supported(value > INT32_MIN && value <= INT32_MAX, "an integer is large");
  return value;
}

Op binary(const char* name, int64_t (*function)(int64_t, int64_t)) {
  return {name, kAnyDType, "a: int, b: int", [function](const Call& call) {
            return Scalar(function(small_integer(call, 0), small_integer(call, 1)));
          }};
}

int64_t floor_divide(int64_t a, int64_t b) {
  require_supported(b > 0, "the divisor is not positive");
  return a / b - (a % b < 0);
}

Result sum(const Call& call) {
  const Dims& terms = call.get<Dims>(0);
  return Scalar(std::accumulate(terms.begin(), terms.end(), int64_t{0}));
}

}  // namespace

OpList size_ops() {
  return {
      {"size", kAnyDType, "input: tensor, dim: int",
       [](const Call& call) { return Scalar(call.tensor(0).size(call.integer(1))); }},
      {"numel", kAnyDType, "input: tensor",
       [](const Call& call) { return Scalar(call.tensor(0).numel()); }},
      {"item", kAnyDType, "input: tensor", [](const Call& call) { return item(call.tensor(0)); }},
      {"size_sum", kAnyDType, "terms: *ints", sum},
      binary("size_add", [](int64_t a, int64_t b) { return a + b; }),
      binary("size_sub", [](int64_t a, int64_t b) { return a - b; }),
      binary("size_mul", [](int64_t a, int64_t b) { return a * b; }),
      binary("size_floordiv", floor_divide),
      binary("size_mod", [](int64_t a, int64_t b) { return a - floor_divide(a, b) * b; }),
      binary("size_max", [](int64_t a, int64_t b) { return std::max(a, b); }),
      binary("size_min", [](int64_t a, int64_t b) { return std::min(a, b); }),
  };
}

}  // namespace rt::graph
