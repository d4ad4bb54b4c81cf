// Appending in place.
#include "graph/reserve.h"
#include "tensors.h"

namespace rt::testing {
namespace {

using graph::Reserve;

TEST(appending_keeps_every_earlier_result) {
  for (int dim = 0; dim < 3; ++dim) {
    Dims shape{2, 1, 3};
    shape[dim] = 400;
    const HeapTensor first = random_tensor(shape, Float32, Spaced);
    const HeapTensor other = random_tensor(shape, Float32);
    std::vector<Tensor> results{first.narrow(dim, 0, 1)};
    int moves = 0;
    for (int64_t length = 1; length < 400; length += 3) {
      const Tensor last = results.back();
      results.push_back(Reserve::append(last, first.narrow(dim, length, 3), dim));
      moves += results.back().bytes() != last.bytes();
      // A second way on from the same tensor must leave the first alone.
      const Tensor rows = other.narrow(dim, length, 2);
      CHECK(values_of(Reserve::append(last, rows, dim).narrow(dim, length, 2)) == values_of(rows));
    }
    CHECK(moves < 10);
    for (const Tensor& result : results) {
      CHECK(values_of(result) == values_of(first.narrow(dim, 0, result.size(dim))));
    }
  }
}

TEST(a_reserve_is_forgotten_with_its_last_tensor) {
  const HeapTensor rows = random_tensor({4, 4}, Float32);
  Tensor grown = Reserve::append(rows, rows, 0);
  const Tensor address = grown.seen_by(grown.device());
  CHECK(Reserve::holding(address) && !Reserve::holding(rows));
  grown = {};
  CHECK(!Reserve::holding(address));
}

}  // namespace
}  // namespace rt::testing
