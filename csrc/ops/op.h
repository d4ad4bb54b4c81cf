// An operation checks its arguments, works out its result's shape, dtype and strides as torch
// would, and launches kernels. It throws InvalidArgument for what torch rejects, and Unsupported
// for what torch may take, warn about or treat specially.
#pragma once

#include <functional>

#include "common/kernels.h"
#include "common/op_info.h"
#include "ops/signature.h"

namespace rt::ops {

// The arguments of one call, in the order of the operation's signature, defaults filled in.
struct Call {
  Value values[kMaxParameters];
  int count = 0;
  Tensor destination;     // Defined for `out=` and for the in-place forms.
  bool in_place = false;  // Then the destination is the first argument.
  DType default_float = DType::Float32;

  template <class T>
  const T* get_if(int index) const {
    return std::get_if<T>(&values[index]);
  }
  template <class T>
  const T& get(int index) const {
    const T* value = get_if<T>(index);
    require(value, "an argument has the wrong type");
    return *value;
  }
  template <class T>
  T get_or(int index, T otherwise) const {
    return has(index) ? get<T>(index) : otherwise;
  }

  bool has(int index) const { return !get_if<std::monostate>(index); }
  const Tensor& tensor(int index) const { return get<Tensor>(index); }
  int64_t integer(int index) const { return get<Scalar>(index).as<int64_t>(); }
  double real(int index) const { return get<Scalar>(index).as<double>(); }
  bool flag(int index) const { return get<Scalar>(index).as<bool>(); }
  Operand operand(int index) const {
    return get_if<Tensor>(index) ? Operand(tensor(index)) : Operand(get<Scalar>(index));
  }
};

// Visits the tensors among a call's arguments, in order. The destination is not one of them.
template <class AnyCall, class Visit>
void for_each_tensor(AnyCall& call, const Visit& visit) {
  for (auto& value : std::span(call.values, call.count)) {
    if (auto* tensor = std::get_if<Tensor>(&value)) visit(*tensor);
    if (auto* list = std::get_if<std::vector<Tensor>>(&value)) std::ranges::for_each(*list, visit);
  }
}

struct Result {
  Result() = default;  // The first argument itself: there was nothing to do.
  Result(Tensor tensor) : value(std::move(tensor)) {}
  Result(Tensor values, Tensor indices) : value(std::move(values)), indices(std::move(indices)) {}
  Result(std::vector<Tensor> tensors) : value(std::move(tensors)) {}
  Result(Scalar number) : value(number) {}

  Value value;
  Tensor indices;
};

// One overload of an operation. Overloads share a name, and are tried in the table's order.
struct Op : OpInfo {
  Op(const char* name, DTypeSet dtypes, const char* signature,
     std::function<Result(const Call&)> body)
      : OpInfo{name, dtypes}, signature(signature), body(std::move(body)) {}

  // Whether a device takes any call of it.
  Support support_on(const Device& device) const;
  // Whether it takes this one. Every caller asks before `run`.
  Support support_on(const Device& device, const Call& call) const;

  // Runs the body. If there is a destination, the result is stored there.
  Result run(const Call& call) const;

  Signature signature;
  std::function<Result(const Call&)> body;
};

using OpList = std::vector<Op>;
const OpList& op_table();

void add_family(OpList& table, OpFamily family, OpList members);

// Attention under another name, for graphs. See AttentionTask for `skips_hidden`.
Op attention_op(const char* name, bool skips_hidden);

// The families that make up the table, one file each.
OpList elementwise_ops();
OpList comparison_ops();
OpList reduction_ops();
OpList normalization_ops();
OpList matmul_ops();
OpList convolution_ops();
OpList transposed_convolution_ops();
OpList pooling_ops();
OpList recurrent_ops();
OpList bag_ops();
OpList attention_ops();
OpList conversion_ops();
OpList creation_ops();
OpList indexing_ops();
OpList selection_ops();
OpList quantized_ops();
OpList fused_ops();
OpList packed_ops();
OpList volume_ops();
OpList resampling_ops();
OpList padding_ops();
OpList gradient_ops();
OpList loss_ops();
OpList attention_gradient_ops();
OpList image_gradient_ops();
OpList batch_norm_ops();
OpList optimizer_ops();

}  // namespace rt::ops
