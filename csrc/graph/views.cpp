#include "graph/overloads.h"
#include "ops/primitives.h"

namespace rt::graph {
namespace {

using namespace ops;

// Replaces a -1 by the size that gives `count` elements.
Dims inferred(Dims shape, int64_t count) {
  int64_t* const unknown = std::ranges::find(shape, -1);
  if (unknown != shape.end()) *unknown = 1;
  span_of(shape, Dims::filled(shape.size(), 0));  // Refuses negative and huge sizes.
  if (unknown == shape.end()) return shape;
  require(shape.product() > 0, "the missing size is ambiguous");
  *unknown = count / shape.product();
  return shape;
}

Dims shape_argument(const Call& call) {
  const Tensor* other = call.get_if<Tensor>(1);
  return other ? other->shape() : call.get<Dims>(1);
}

Result view(const Call& call) {
  return call.tensor(0).view(inferred(shape_argument(call), call.tensor(0).numel()));
}

Result view_or_copy(const Call& call) {
  return reshape(call.tensor(0), inferred(shape_argument(call), call.tensor(0).numel()));
}

Result flatten(const Call& call) {
  const Tensor& input = call.tensor(0);
  if (input.rank() == 0) return input.unsqueeze(0);
  const int first = wrap_dim(call.integer(1), input.rank());
  const int last = wrap_dim(call.integer(2), input.rank()) + 1;
  require(first < last, "the dimensions are in the wrong order");
  const Dims& shape = input.shape();
  return reshape(input, spliced(shape, first, last, {shape.slice(first, last).product()}));
}

Result unflatten(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int dim = wrap_dim(call.integer(1), input.rank());
  const Dims sizes = inferred(call.get<Dims>(2), input.size(dim));
  return input.view(spliced(input.shape(), dim, dim + 1, sizes));
}

Result expand(const Call& call) {
  const Tensor& input = call.tensor(0);
  Dims shape = shape_argument(call);
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == -1) shape[dim] = input.size(dim - shape.size());
  }
  span_of(shape, Dims::filled(shape.size(), 0));
  return input.expand(shape);
}

Result squeeze(const Call& call) {
  Tensor result = call.tensor(0);
  const int rank = result.rank();
  unsigned chosen = call.has(1) ? 0 : ~0u;
  for (int64_t dim : call.get_or(1, Dims())) chosen |= 1u << wrap_dim(dim, std::max(rank, 1));
  for (int dim = rank - 1; dim >= 0; --dim) {
    if (chosen >> dim & 1 && result.size(dim) == 1) result = result.select(dim, 0);
  }
  return result;
}

int64_t from_start(int64_t index, int64_t size) { return index < 0 ? index + size : index; }

Result narrow(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int dim = wrap_dim(call.integer(1), input.rank());
  return input.narrow(dim, from_start(call.integer(2), input.size(dim)), call.integer(3));
}

Result select(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int dim = wrap_dim(call.integer(1), input.rank());
  return input.select(dim, from_start(call.integer(2), input.size(dim)));
}

Result slice(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int dim = wrap_dim(call.integer(1), input.rank());
  const int64_t size = input.size(dim), step = call.integer(4);
  require(step > 0 && step <= INT32_MAX, "the step is not valid");
  const auto bound = [&](int index, int64_t otherwise) {
    return call.has(index) ? std::clamp<int64_t>(from_start(call.integer(index), size), 0, size)
                           : otherwise;
  };
  const int64_t start = bound(2, 0), length = std::max<int64_t>(bound(3, size) - start, 0);
  const Tensor range = input.narrow(dim, start, length);
  Dims shape = range.shape(), strides = range.strides();
  shape[dim] = ceil_div(length, step);
  strides[dim] *= step;
  return range.as_strided(shape, strides);
}

Result unfold(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int dim = wrap_dim(call.integer(1), input.rank());
  const int64_t size = call.integer(2), step = call.integer(3);
  require_supported(size > 0 && size <= input.size(dim) && step > 0 && step <= INT32_MAX,
                    "the window is not valid");
  Dims shape = input.shape(), strides = input.strides();
  shape.push_back(size);
  strides.push_back(strides[dim]);
  shape[dim] = (shape[dim] - size) / step + 1;
  strides[dim] *= step;
  return input.as_strided(shape, strides);
}

// Cuts `input` along `dim` into pieces of `length(0)`, `length(1)`...
template <class Length>
Result cut(const Tensor& input, int64_t dim, int64_t count, const Length& length) {
  const int at = wrap_dim(dim, input.rank());
  Result result;
  auto& pieces = result.value.emplace<std::vector<Tensor>>();
  int64_t start = 0;
  for (int64_t i = 0; i < count; start += length(i++)) {
    pieces.push_back(input.narrow(at, start, length(i)));
  }
  require(start == input.size(at), "the pieces do not add up");
  return result;
}

Result cut_evenly(const Tensor& input, int64_t dim, int64_t length) {
  const int64_t size = input.size(dim);
  require_supported(size > 0 && length > 0, "a piece is empty");
  return cut(input, dim, (size - 1) / length + 1,
             [&](int64_t i) { return std::min(length, size - i * length); });
}

Result split(const Call& call) {
  const Dims* lengths = call.get_if<Dims>(1);
  if (!lengths) return cut_evenly(call.tensor(0), call.integer(2), call.integer(1));
  return cut(call.tensor(0), call.integer(2), lengths->size(),
             [&](int i) { return (*lengths)[i]; });
}

Result chunk(const Call& call) {
  require(call.integer(1) > 0, "there are no chunks");
  const int64_t length = (call.tensor(0).size(call.integer(2)) - 1) / call.integer(1) + 1;
  return cut_evenly(call.tensor(0), call.integer(2), length);
}

Result unbind(const Call& call) {
  Result result = cut_evenly(call.tensor(0), call.integer(1), 1);
  for (Tensor& piece : std::get<std::vector<Tensor>>(result.value)) {
    piece = piece.select(call.integer(1), 0);
  }
  return result;
}

Result pick(const Call& call) {
  const auto& pieces = call.get<std::vector<Tensor>>(0);
  return pieces[wrap_dim(call.integer(1), pieces.size())];
}

}  // namespace

OpList view_ops() {
  // clang-format off
  constexpr const char* kLikeOther = "input: tensor, other: tensor";
  return {
    {"view", kAnyDType, "input: tensor, size: *ints", view},
    {"view_as", kAnyDType, kLikeOther, view},
    {"reshape", kAnyDType, "input: tensor, shape: *ints", view_or_copy},
    {"reshape_as", kAnyDType, kLikeOther, view_or_copy},
    {"flatten", kAnyDType, "input: tensor, start_dim: int = 0, end_dim: int = -1", flatten},
    {"unflatten", kAnyDType, "input: tensor, dim: int, sizes: ints", unflatten},
    {"expand", kAnyDType, "input: tensor, size: *ints", expand},
    {"expand_as", kAnyDType, kLikeOther, expand},
    {"permute", kAnyDType, "input: tensor, dims: *ints", [](const Call& call) { return call.tensor(0).permute(call.get<Dims>(1)); }},
    {"transpose", kAnyDType, "input: tensor, dim0: int, dim1: int", [](const Call& call) { return call.tensor(0).transpose(call.integer(1), call.integer(2)); }},
    {"squeeze", kAnyDType, "input: tensor, dim: ints|none = None", squeeze},
    {"unsqueeze", kAnyDType, "input: tensor, dim: int", [](const Call& call) { return call.tensor(0).unsqueeze(call.integer(1)); }},
    {"narrow", kAnyDType, "input: tensor, dim: int, start: int, length: int", narrow},
    {"select", kAnyDType, "input: tensor, dim: int, index: int", select},
    {"slice", kAnyDType, "input: tensor, dim: int, start: int|none, stop: int|none, step: int", slice},
    {"unfold", kAnyDType, "input: tensor, dimension: int, size: int, step: int", unfold},
    {"detach", kAnyDType, "input: tensor", [](const Call& call) { return call.tensor(0); }},
    {"split", kAnyDType, "input: tensor, split_size: int, dim: int = 0", split},
    {"split", kAnyDType, "input: tensor, split_size: ints, dim: int = 0", split},
    {"chunk", kAnyDType, "input: tensor, chunks: int, dim: int = 0", chunk},
    {"unbind", kAnyDType, "input: tensor, dim: int = 0", unbind},
    {"pick", kAnyDType, "input: tensors, index: int", pick},
  };
  // clang-format on
}

}  // namespace rt::graph
