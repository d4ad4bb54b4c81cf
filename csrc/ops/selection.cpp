// Operations that choose elements by their values: what turns logits into tokens.
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

constexpr DTypeSet kNarrowFloats = kFloats & ~only(DType::Float64);

// A row has a cost of its own, whatever its length.
void require_long_or_few_rows(const Tensor& input, int dim) {
  constexpr int64_t kShortRow = 16, kFewRows = 64;
  require_worthwhile(input.size(dim) > kShortRow || input.numel() <= kFewRows * input.size(dim),
                     "there are many short rows");
}

int checked_dim(const Tensor& input, int64_t given_dim) {
  require_supported(input.rank() > 0 && input.numel() > 0,
                    "the input is empty, or has no dimensions");
  const int dim = wrap_dim(given_dim, input.rank());
  require_supported(input.size(dim) <= 1 << 28, "the dimension is too long");
  require_long_or_few_rows(input, dim);
  return dim;
}

// Calls `run(values, indices, input)` with matrices whose rows lie along `dim`.
template <class Run>
Result along_rows(const Tensor& input, int dim, const Dims& shape, const Dims& strides,
                  const Run& run) {
  const Tensor values = Tensor::empty(input.device(), shape, strides, input.dtype());
  const Tensor indices = Tensor::empty(input.device(), shape, strides, DType::Int64);
  const int64_t rows = input.numel() / input.size(dim);
  const Tensor source = reshape(input.transpose(dim, -1), {rows, input.size(dim)});
  const Tensor turned = values.transpose(dim, -1);
  const Dims flat{rows, shape[dim]};
  if (turned.is_contiguous()) {
    run(turned.view(flat), indices.transpose(dim, -1).view(flat), source);
  } else {
    const Tensor own_values = Tensor::empty(input.device(), flat, input.dtype());
    const Tensor own_indices = Tensor::empty(input.device(), flat, DType::Int64);
    run(own_values, own_indices, source);
    launch(CopyTask{turned, own_values.view(turned.shape())});
    launch(CopyTask{indices.transpose(dim, -1), own_indices.view(turned.shape())});
  }
  return {values, indices};
}

Result sort(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int dim = checked_dim(input, call.integer(1));
  // torch then does not sort at all, which leaves the ties in another order.
  require_supported(input.stride(dim) != 0, "the input is broadcast along the dimension");
  return along_rows(input, dim, input.shape(), strides_like(input),
                    [&](const Tensor& values, const Tensor& indices, const Tensor& rows) {
                      launch(SortTask{values, indices, rows, call.flag(2)});
                    });
}

Result argsort(const Call& call) {
  require_supported(!call.destination.defined(), "only a stable argsort takes an output");
  return sort(call).indices;
}

Result top_k(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int dim = checked_dim(input, call.integer(2));
  Dims shape = input.shape();
  shape[dim] = call.integer(1);
  require(shape[dim] >= 0 && shape[dim] <= input.size(dim), "k is out of range");
  require_supported(shape[dim] > 0, "the result is empty");
  return along_rows(input, dim, shape, contiguous_strides(shape),
                    [&](const Tensor& values, const Tensor& indices, const Tensor& rows) {
                      launch(TopKTask{values, indices, rows, call.flag(3), call.flag(4)});
                    });
}

Result multinomial(const Call& call) {
  const Tensor& weights = call.tensor(0);
  const Generator* generator = call.get_if<Generator>(3);
  require_supported(generator, "there is no generator");
  // A call that has drawn must not go to torch after all, as one with a wrong output would.
  require_supported(!call.destination.defined(), "there is an output");
  require(weights.rank() == 1 || weights.rank() == 2, "the weights are not one or more rows");
  require_supported(weights.numel() > 0, "the input is empty");
  const int64_t length = weights.size(-1), count = call.integer(1);
  require(length <= 1 << 24, "there are too many categories");
  require_supported(count == 1 || !call.flag(2), "several samples are drawn with replacement");
  require(count > 0 && count <= length, "the number of samples is out of range");
  require_long_or_few_rows(weights, -1);
  // torch draws in the order of the memory.
  require_supported(
      strides_match(weights.shape(), strides_like(weights), contiguous_strides(weights.shape())),
      "the weights are transposed");
  Dims shape = weights.shape();
  shape.back() = count;
  const Tensor out = Tensor::empty(weights.device(), shape, DType::Int64);
  const int64_t rows = weights.numel() / length;
  launch(
      SampleTask{out.view({rows, count}), as_contiguous(weights).view({rows, length}), *generator});
  return out;
}

// For integers that lie close together, as a vocabulary's ids do.
Tensor found_in_table(const Tensor& elements, const Tensor& tests, bool inverts) {
  const std::vector<int64_t> wanted = integers_in(tests);
  const auto [least, most] = std::ranges::minmax(wanted);
  const uint64_t last = uint64_t(most) - uint64_t(least);
  require_worthwhile(last < 16 * uint64_t(elements.numel()), "the elements to test for are sparse");
  std::vector<uint8_t> table(last + 2, inverts);  // With one more, for all that are outside it.
  for (int64_t each : wanted) table[uint64_t(each) - uint64_t(least)] = !inverts;

  const Tensor source = as_contiguous(as_dtype(elements, DType::Int64));
  const Tensor found = Tensor::empty(elements.device(), elements.shape(), DType::Bool);
  std::ranges::transform(std::span(source.data<int64_t>(), source.numel()),
                         reinterpret_cast<uint8_t*>(found.bytes()),
                         [answers = table.data(), first = uint64_t(least), last](int64_t each) {
                           return answers[std::min(uint64_t(each) - first, last + 1)];
                         });
  return found;
}

// Given many floats on both sides, torch sorts.
Result is_in(const Call& call) {
  constexpr int64_t kFewTests = 16, kFewPairs = 1 << 16;
  const Tensor &elements = call.tensor(0), &tests = call.tensor(1);
  const int64_t count = elements.numel(), test_count = tests.numel();
  require_same_dtype({&elements, &tests});
  require(elements.dtype() != DType::Bool, "a bool is not allowed here");
  require_supported(count > 0 && test_count > 0, "an operand is empty");
  const bool inverts = call.flag(2);
  if (test_count > kFewTests && test_count > kFewPairs / count) {
    require_worthwhile(!is_float(tests.dtype()), "there are many floats to test for");
    return found_in_table(elements, reshape(tests, {test_count}), inverts);
  }
  const Tensor pairs = apply(inverts ? ElementwiseOp::ne : ElementwiseOp::eq,
                             {reshape(elements, {1, count}), reshape(tests, {test_count, 1})});
  Tensor found = pairs;
  if (test_count > 1) {
    found = Tensor::empty(elements.device(), {1, count}, DType::Bool);
    launch(ReduceTask{inverts ? ReduceOp::Min : ReduceOp::Max, DType::Bool, found, pairs});
  }
  return found.as_strided(elements.shape(), contiguous_strides(elements.shape()));
}

}  // namespace

OpList selection_ops() {
  // clang-format off
  constexpr const char* kSort = "input: tensor, dim: int = -1, descending: bool = False";
  return {
    {"sort", kNarrowFloats, kSort, sort},
    {"argsort", kNarrowFloats, kSort, argsort},
    {"topk", kNarrowFloats, "input: tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True", top_k},
    {"multinomial", only(DType::Float32), "input: tensor, num_samples: int, replacement: bool = False, *, generator: generator|none = None", multinomial},
    {"isin", kNumbers, "elements: tensor, test_elements: tensor, *, invert: bool = False", is_in},
  };
  // clang-format on
}

}  // namespace rt::ops
