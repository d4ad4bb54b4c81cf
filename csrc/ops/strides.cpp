#include "ops/strides.h"

namespace rt::ops {
namespace {

// Innermost first: the channels, the spatial dimensions from the last, then the batch.
Dims channels_last_order(int rank) {
  Dims order{1};
  for (int dim = rank - 1; dim >= 2; --dim) order.push_back(dim);
  order.push_back(0);
  return order;
}

// Dense strides in the order that the operands' strides suggest. Broadcast dimensions have no say,
// so some pairs stay undecided and the order of comparisons matters: it is an insertion sort.
Dims strides_by_vote(const Dims& shape, std::span<const Operand> operands) {
  const auto stride_in = [&](const Tensor& tensor, int dim) {
    const int own_dim = dim - (shape.size() - tensor.rank());
    return own_dim >= 0 && tensor.shape()[own_dim] == shape[dim] ? tensor.strides()[own_dim] : 0;
  };
  const auto belongs_outside = [&](int dim, int other) -> std::optional<bool> {
    for (const Operand& operand : operands) {
      if (!operand.tensor) continue;
      const int64_t a = stride_in(*operand.tensor, dim), b = stride_in(*operand.tensor, other);
      if (a == 0 || b == 0) continue;
      if (a != b) return a > b;
      if (shape[dim] > shape[other]) return true;
    }
    return std::nullopt;
  };

  Dims order;
  bool reordered = false;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    order.push_back(dim);
    for (int moving = order.size() - 1, place = moving - 1; place >= 0; --place) {
      const std::optional<bool> swap = belongs_outside(order[place], order[moving]);
      if (!swap) continue;
      if (!*swap) break;
      std::swap(order[place], order[moving]);
      moving = place;
      reordered = true;
    }
  }
  return reordered ? dense_strides(shape, order) : contiguous_strides(shape);
}

}  // namespace

Dims format_strides(const Dims& shape, MemoryFormat format) {
  if (format == MemoryFormat::Contiguous) return contiguous_strides(shape);
  require(format != MemoryFormat::Preserve &&
              shape.size() == (format == MemoryFormat::ChannelsLast ? 4 : 5),
          "the memory format does not suit the tensor");
  return dense_strides(shape, channels_last_order(shape.size()));
}

MemoryFormat suggested_format(const Tensor& tensor) {
  const int rank = tensor.rank();
  if ((rank != 4 && rank != 5) || tensor.numel() == 0 || tensor.stride(1) == 0) {
    return MemoryFormat::Contiguous;
  }
  int64_t covered = 0;
  for (int64_t dim : channels_last_order(rank)) {
    // An image of one element fits both formats, and counts as contiguous.
    const bool ambiguous = dim == 0 && covered == tensor.stride(1);
    if (tensor.stride(dim) < covered || ambiguous) return MemoryFormat::Contiguous;
    covered = tensor.stride(dim) * tensor.size(dim);
  }
  return rank == 4 ? MemoryFormat::ChannelsLast : MemoryFormat::ChannelsLast3d;
}

Dims strides_like(const Tensor& tensor, MemoryFormat format) {
  if (format != MemoryFormat::Preserve) return format_strides(tensor.shape(), format);
  const Operand operand[] = {tensor};
  return tensor.is_dense() ? tensor.strides() : strides_by_vote(tensor.shape(), operand);
}

Dims elementwise_strides(const Dims& shape, std::span<const Operand> operands) {
  const auto all_have = [&](const Dims& strides) {
    return std::ranges::all_of(operands, [&](const Operand& operand) {
      return operand.tensor && operand.tensor->shape() == shape &&
             strides_match(shape, operand.tensor->strides(), strides);
    });
  };
  if (const Dims strides = contiguous_strides(shape); shape.size() <= 1 || all_have(strides)) {
    return strides;
  }
  if (shape.size() == 4) {
    const Dims strides = format_strides(shape, MemoryFormat::ChannelsLast);
    if (all_have(strides)) return strides;
  }
  const Tensor* first = operands[0].tensor;
  if (first && first->shape() == shape && first->is_dense() && all_have(first->strides()) &&
      std::ranges::all_of(operands,
                          [&](auto& o) { return o.tensor->strides() == first->strides(); })) {
    return first->strides();
  }
  return strides_by_vote(shape, operands);
}

}  // namespace rt::ops
