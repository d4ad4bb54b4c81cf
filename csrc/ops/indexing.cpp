// Operations that pick elements out of tensors, or put tensors together.
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

Tensor concatenate(const std::vector<Tensor>& pieces, int64_t given_dim) {
  // torch lets a one-dimensional empty tensor join anything.
  const auto counts = [](const Tensor& piece) { return piece.shape() != Dims{0}; };
  const auto first = std::ranges::find_if(pieces, counts);
  require_supported(first != pieces.end(), "there is nothing to join");
  const int dim = wrap_dim(given_dim, first->rank());
  Dims shape = first->shape();
  shape[dim] = 0;
  DType dtype = first->dtype();
  MemoryFormat format = suggested_format(*first);
  for (const Tensor& piece : pieces) {
    dtype = promote(dtype, piece.dtype());
    if (suggested_format(piece) != format) format = MemoryFormat::Contiguous;
    if (!counts(piece)) continue;
    Dims expected = shape;
    expected[dim] = piece.size(dim);
    require(piece.shape() == expected, "the shapes do not match");
    shape[dim] += piece.size(dim);
  }

  Tensor out = Tensor::empty(first->device(), shape, format_strides(shape, format), dtype);
  int64_t start = 0;
  for (const Tensor& piece : pieces) {
    if (!counts(piece)) continue;
    launch(CopyTask{out.narrow(dim, start, piece.size(dim)), piece});
    start += piece.size(dim);
  }
  return out;
}

Result cat(const Call& call) {
  return concatenate(call.get<std::vector<Tensor>>(0), call.integer(1));
}

Result stack(const Call& call) {
  std::vector<Tensor> pieces = call.get<std::vector<Tensor>>(0);
  require_supported(!pieces.empty() && pieces[0].numel() > 0, "there is nothing to join");
  Dims shape = pieces[0].shape();
  const int dim = wrap_dim(call.integer(1), shape.size() + 1);
  for (Tensor& piece : pieces) {
    require(piece.shape() == shape, "the shapes do not match");
    if (dim == shape.size()) piece = piece.unsqueeze(dim);
  }
  shape.insert(dim, pieces.size());
  Tensor joined = concatenate(pieces, dim);
  if (joined.rank() == shape.size()) return joined;
  Dims strides = joined.view(shape).strides();
  // torch's view hands the last stride on to trailing dimensions of size one.
  for (int i = shape.size() - 1; i >= 0 && shape[i] == 1; --i) strides[i] = joined.stride(-1);
  return joined.as_strided(shape, strides);
}

Tensor gather(const Tensor& input, int dim, const Tensor& index, const Dims& shape) {
  require(index.dtype() == DType::Int64 || index.dtype() == DType::Int32,
          "the index is not an integer");
  require_supported(input.numel() > 0, "the input is empty");
  Tensor out = Tensor::empty(input.device(), shape, input.dtype());
  launch(GatherTask{out, input, as_dtype(index, DType::Int64), dim});
  return out;
}

Tensor select_slices(const Tensor& input, int64_t given_dim, const Tensor& index) {
  require_supported(input.rank() > 0, "the input has no dimensions");
  const int dim = wrap_dim(given_dim, input.rank());
  Dims shape = input.shape(), index_shape = Dims::filled(input.rank(), 1);
  shape[dim] = index_shape[dim] = index.numel();
  return gather(input, dim, reshape(index, index_shape), shape);
}

Result index_select(const Call& call) {
  require(call.tensor(2).rank() <= 1, "the index is not a vector");
  return select_slices(call.tensor(0), call.integer(1), call.tensor(2));
}

Result gather_elements(const Call& call) {
  const Tensor &input = call.tensor(0), &index = call.tensor(2);
  require_supported(input.rank() > 0 && index.rank() > 0, "an operand has no dimensions");
  const int dim = wrap_dim(call.integer(1), input.rank());
  // Torch checks nothing about an empty index.
  const auto check = index.numel() > 0 ? require : require_supported;
  check(index.dtype() == DType::Int64 || index.dtype() == DType::Int32,
        "the index is not an integer");
  check(index.rank() == input.rank(), "the index has the wrong rank");
  for (int i = 0; i < input.rank(); ++i) {
    check(i == dim || index.size(i) <= input.size(i), "the index is larger than the input");
  }
  return gather(input, dim, index, index.shape());
}

Result take_along_dim(const Call& call) {
  const Tensor &input = call.tensor(0), &index = call.tensor(1);
  require_supported(index.dtype() == DType::Int64 && index.rank() == input.rank() &&
                        index.rank() > 0 && index.numel() > 0,
                    "the index is not int64 of the input's rank");
  const int dim = wrap_dim(call.integer(2), input.rank());
  Dims shape = index.shape(), input_shape = input.shape();
  for (int i = 0; i < input.rank(); ++i) {
    if (i != dim) shape[i] = input_shape[i] = shape[i] == 1 ? input_shape[i] : shape[i];
  }
  return gather(input.expand(input_shape), dim, index, shape);
}

Result scatter(const Call& call) {
  constexpr int64_t kFewElements = 1024, kLongLine = 16;
  const Tensor &input = call.tensor(0), &index = call.tensor(2);
  const Tensor* source = call.get_if<Tensor>(3);
  require_supported(input.rank() > 0 && input.numel() > 0 && index.numel() > 0,
                    "an operand is empty, or has no dimensions");
  require_supported(index.dtype() == DType::Int64, "the index is not int64");
  require_supported(index.rank() == input.rank() && (!source || source->rank() == input.rank()),
                    "the operands' ranks differ");
  require_supported(!call.in_place || (index.bytes() != input.bytes() &&
                                       (!source || source->bytes() != input.bytes())),
                    "the output overlaps an input");
  const int dim = wrap_dim(call.integer(1), input.rank());
  for (int i = 0; i < input.rank(); ++i) {
    require((i == dim || index.size(i) <= input.size(i)) &&
                (!source || index.size(i) <= source->size(i)),
            "the index is larger than an operand");
  }
  require_worthwhile(
      index.numel() <= kFewElements || (index.stride(dim) == 1 && input.stride(dim) == 1 &&
                                        dim == input.rank() - 1 && index.size(dim) >= kLongLine),
      "the index does not lie in long rows");
  Tensor values;
  if (source) {
    require_same_dtype({&input, source});
    values = source->as_strided(index.shape(), source->strides());
  } else {
    require_supported(fits(call.get<Scalar>(3), input.dtype()), "a number does not fit the dtype");
    values = Tensor::empty(input.device(), {}, input.dtype());
    launch(CopyTask{values, call.get<Scalar>(3)});
    values = values.expand(index.shape());
  }
  const Tensor out =
      call.in_place ? input : copy_of(input, contiguous_strides(input.shape()), input.dtype());
  launch(ScatterTask{out, values, index, dim});
  return out;
}

// One copy for each run of consecutive indices: a cache of keys is written in a single run.
Result index_copy(const Call& call) {
  constexpr int64_t kFewRuns = 8, kWorthACopy = 256;
  const Tensor &input = call.tensor(0), &index = call.tensor(2), &source = call.tensor(3);
  require_same_dtype({&input, &source});
  require_supported(index.dtype() == DType::Int64 && index.rank() == 1,
                    "the index is not an int64 vector");
  require_supported(input.rank() > 0 && source.numel() > 0,
                    "an operand is empty, or has no dimensions");
  require_supported(
      !call.in_place || (source.bytes() != input.bytes() && index.bytes() != input.bytes()),
      "the output overlaps an input");
  const int dim = wrap_dim(call.integer(1), input.rank());
  Dims shape = input.shape();
  shape[dim] = index.numel();
  require(source.shape() == shape, "the shapes do not match");

  const std::vector<int64_t> places = integers_in(index);
  std::vector<int64_t> ends;
  for (int64_t i = 0; i < shape[dim]; ++i) {
    require(places[i] >= 0 && places[i] < input.size(dim), "an index is out of range");
    if (i + 1 == shape[dim] || places[i + 1] != places[i] + 1) ends.push_back(i + 1);
  }
  // Narrow slices would each pass over all of the cache lines.
  const bool is_wide = shape_around(shape, dim)[2] >= 16;
  require_worthwhile(
      std::ssize(ends) <= std::max(kFewRuns, is_wide ? source.numel() / kWorthACopy : 0),
      "the indices are scattered");
  const Tensor out =
      call.in_place ? input : copy_of(input, contiguous_strides(input.shape()), input.dtype());
  int64_t start = 0;
  for (int64_t end : ends) {
    const int64_t count = end - start;
    launch(CopyTask{out.narrow(dim, places[start], count), source.narrow(dim, start, count)});
    start = end;
  }
  return out;
}

Result embedding(const Call& call) {
  const Tensor &index = call.tensor(0), &table = call.tensor(1);
  require(table.rank() == 2, "the weight is not a matrix");
  if (call.has(2)) wrap_dim(call.integer(2), std::min<int64_t>(table.size(0), INT32_MAX));
  Dims shape = index.shape();
  shape.push_back(table.size(1));
  return select_slices(table, 0, index).as_strided(shape, contiguous_strides(shape));
}

}  // namespace

OpList indexing_ops() {
  return {
      {"cat", kAnyDType, "tensors: tensors, dim: int = 0", cat},
      {"stack", kAnyDType, "tensors: tensors, dim: int = 0", stack},
      {"index_select", kAnyDType, "input: tensor, dim: int, index: tensor", index_select},
      {"index_copy", kAnyDType, "input: tensor, dim: int, index: tensor, source: tensor",
       index_copy},
      {"gather", kAnyDType, "input: tensor, dim: int, index: tensor, *, sparse_grad: bool = False",
       gather_elements},
      {"take_along_dim", kAnyDType, "input: tensor, indices: tensor, dim: int", take_along_dim},
      {"scatter", kAnyDType, "input: tensor, dim: int, index: tensor, src: tensor", scatter},
      {"scatter", kAnyDType, "input: tensor, dim: int, index: tensor, value: number", scatter},
      {"embedding", kAnyDType,
       "input: tensor, weight: tensor, *, padding_idx: int|none, max_norm: none, "
       "norm_type: number, scale_grad_by_freq: bool, sparse: bool",
       embedding},
  };
}

}  // namespace rt::ops
