// Sums, means and maxima of groups of embeddings.
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"

namespace rt::ops {
namespace {

// Where each bag starts, and then where the last one ends.
std::vector<int64_t> bounds_of(const Tensor& index, const Tensor* offsets, bool includes_last) {
  require(index.rank() == (offsets ? 1 : 2), "the index has the wrong rank");
  std::vector<int64_t> bounds;
  if (!offsets) {
    bounds.resize(index.size(0) + 1);
    const int64_t length = index.size(1);
    for (int64_t bag = 0; bag < std::ssize(bounds); ++bag) bounds[bag] = bag * length;
    return bounds;
  }
  require(offsets->rank() == 1, "the offsets are not a vector");
  bounds = integers_in(*offsets);
  if (!includes_last) bounds.push_back(index.numel());
  require_supported(bounds.size() > 1 && bounds.front() == 0 && bounds.back() == index.numel() &&
                        std::ranges::is_sorted(bounds),
                    "the offsets do not divide the index");
  return bounds;
}

BagTask::Mode mode_named(std::string_view name) {
  require(name == "sum" || name == "mean" || name == "max", "unknown mode");
  return name == "sum" ? BagTask::Sum : name == "mean" ? BagTask::Mean : BagTask::Max;
}

Result embedding_bag(const Call& call) {
  const Tensor &index = call.tensor(0), &table = call.tensor(1);
  const Tensor* given_factors = call.get_if<Tensor>(8);
  const BagTask::Mode mode = mode_named(call.get<std::string_view>(6));
  require(table.rank() == 2 && is_float(table.dtype()), "the weight is not a float matrix");
  require_supported(index.numel() > 0 && table.numel() > 0, "an operand is empty");
  require(mode != BagTask::Max || !(call.flag(5) || call.flag(7)), "max takes neither option");
  require(!given_factors || (mode == BagTask::Sum && given_factors->shape() == index.shape()),
          "per_sample_weights do not suit the call");
  require_same_dtype({&table, given_factors});

  require(index.dtype() == DType::Int64 || index.dtype() == DType::Int32,
          "an index is not an integer");
  const Tensor indices = as_contiguous(as_dtype(index, DType::Int64));
  const std::span<const int64_t> rows(indices.data<int64_t>(), indices.numel());
  const std::vector<int64_t> bounds = bounds_of(index, call.get_if<Tensor>(2), call.flag(9));
  const auto is_in_range = [limit = uint64_t(table.size(0))](uint64_t row) { return row < limit; };
  require(std::ranges::all_of(rows, is_in_range), "an index is out of range");
  require_supported(table.size(0) <= INT32_MAX, "the weight has too many rows");
  const int64_t skipped = call.has(10) ? wrap_dim(call.integer(10), table.size(0)) : -1;
  const Tensor factors =
      given_factors ? as_contiguous(as_dtype(*given_factors, widened(table.dtype()))) : Tensor();
  const Tensor out =
      Tensor::empty(table.device(), {std::ssize(bounds) - 1, table.size(1)}, table.dtype());
  launch(BagTask{mode, out, table, rows, bounds, given_factors ? &factors : nullptr, skipped});
  return out;
}

}  // namespace

OpList bag_ops() {
  return {
      {"embedding_bag", kNumbers,
       "input: tensor, weight: tensor, *, offsets: tensor|none, max_norm: none, norm_type: number, "
       "scale_grad_by_freq: bool, mode: str, sparse: bool, per_sample_weights: tensor|none, "
       "include_last_offset: bool, padding_idx: int|none",
       embedding_bag},
  };
}

}  // namespace rt::ops
