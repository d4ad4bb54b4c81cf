#include "ops/op.h"

namespace rt::ops {
namespace {

bool share_memory(const Tensor& a, const Tensor& b) {
  const auto end = [](const Tensor& t) {
    return t.bytes() + span_of(t.shape(), t.strides()) * size_of(t.dtype());
  };
  return a.bytes() < end(b) && b.bytes() < end(a);
}

bool same_view(const Tensor& a, const Tensor& b) {
  return a.bytes() == b.bytes() && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         a.strides() == b.strides();
}

// True if each stride steps over all that the smaller ones span.
bool has_distinct_elements(const Tensor& tensor) {
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    int64_t inner_span = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      if (other == dim || tensor.strides()[other] > tensor.strides()[dim]) continue;
      inner_span += (tensor.shape()[other] - 1) * tensor.strides()[other];
    }
    if (tensor.shape()[dim] > 1 && tensor.strides()[dim] <= inner_span) return false;
  }
  return true;
}

// The first `may_be_output` arguments may be the destination itself. Nothing else may touch it.
void check_overlap(const Call& call, int may_be_output) {
  const Tensor& destination = call.destination;
  const auto check = [&](const Tensor& input, bool may_be_the_output) {
    require_supported(
        (may_be_the_output && same_view(input, destination)) || !share_memory(input, destination),
        "the output overlaps an input");
  };
  for (int i = 0; i < call.count; ++i) {
    if (const Tensor* input = call.get_if<Tensor>(i)) check(*input, i < may_be_output);
    if (const auto* inputs = call.get_if<std::vector<Tensor>>(i)) {
      for (const Tensor& input : *inputs) check(input, false);
    }
  }
}

}  // namespace

Support Op::support_on(const Device& device) const {
  return family == OpFamily::Metadata ? Support{} : device.supports(*this, {});
}

Support Op::support_on(const Device& device, const Call& call) const {
  if (family == OpFamily::Metadata || device.memory() == MemoryKind::Host) return {};
  thread_local std::vector<const Tensor*> operands;  // Kept, to spare each call an allocation.
  operands.clear();
  for_each_tensor(call, [&](const Tensor& tensor) { operands.push_back(&tensor); });
  return device.supports(*this, operands);
}

Result Op::run(const Call& call) const {
  if (!call.destination.defined()) return body(call);
  require_supported(has_distinct_elements(call.destination), "the output overlaps itself");
  check_overlap(call, call.count);
  Result result = body(call);
  require_supported(!std::holds_alternative<std::vector<Tensor>>(result.value),
                    "there are several results");
  const Tensor* made = std::get_if<Tensor>(&result.value);
  if (made && !same_view(*made, call.destination)) {
    require_supported(made->shape() == call.destination.shape() &&
                          made->dtype() == call.destination.dtype() && !result.indices.defined(),
                      "the output has another shape or dtype than the result");
    // Only elementwise operations can write over an input: torch refuses, or reads what it wrote.
    check_overlap(call, call.in_place ? 1 : 0);
    launch(CopyTask{call.destination, *made});
  }
  return result;
}

void add_family(OpList& table, OpFamily family, OpList members) {
  for (Op& op : members) table.emplace_back(std::move(op)).family = family;
}

const OpList& op_table() {
  static const OpList* const table = [] {
    auto* all = new OpList;  // Never destroyed: daemon threads may outlive static destructors.
    add_family(*all, OpFamily::Elementwise, elementwise_ops());
    add_family(*all, OpFamily::Comparison, comparison_ops());
    add_family(*all, OpFamily::Reduction, reduction_ops());
    add_family(*all, OpFamily::Normalization, normalization_ops());
    add_family(*all, OpFamily::Matmul, matmul_ops());
    add_family(*all, OpFamily::Convolution, convolution_ops());
    add_family(*all, OpFamily::TransposedConvolution, transposed_convolution_ops());
    add_family(*all, OpFamily::Pooling, pooling_ops());
    add_family(*all, OpFamily::Recurrent, recurrent_ops());
    add_family(*all, OpFamily::Bag, bag_ops());
    add_family(*all, OpFamily::Attention, attention_ops());
    add_family(*all, OpFamily::Conversion, conversion_ops());
    add_family(*all, OpFamily::Creation, creation_ops());
    add_family(*all, OpFamily::Indexing, indexing_ops());
    add_family(*all, OpFamily::Selection, selection_ops());
    add_family(*all, OpFamily::Fused, fused_ops());
    add_family(*all, OpFamily::Packed, packed_ops());
    add_family(*all, OpFamily::Quantized, quantized_ops());
    add_family(*all, OpFamily::Volume, volume_ops());
    add_family(*all, OpFamily::Resampling, resampling_ops());
    add_family(*all, OpFamily::Padding, padding_ops());
    add_family(*all, OpFamily::Gradient, gradient_ops());
    add_family(*all, OpFamily::Gradient, loss_ops());
    add_family(*all, OpFamily::Gradient, attention_gradient_ops());
    add_family(*all, OpFamily::Gradient, image_gradient_ops());
    add_family(*all, OpFamily::Gradient, batch_norm_ops());
    add_family(*all, OpFamily::Optimizer, optimizer_ops());
    return all;
  }();
  return *table;
}

}  // namespace rt::ops
