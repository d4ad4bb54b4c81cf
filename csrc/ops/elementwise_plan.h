#pragma once

#include "ops/op.h"

namespace rt::ops {

// One elementwise launch, with torch's broadcasting, promotion and strides.
class ElementwisePlan {
 public:
  // What decides a new result's strides. It depends on how torch implements the operation.
  enum class Layout { ByAllInputs, ByFirstInput, EmptyLike, Contiguous };

  // The first `promoted` inputs decide the dtype; the rest are parameters, such as `alpha`.
  ElementwisePlan(ElementwiseOp op, std::span<const Operand> inputs, int promoted,
                  DType default_float);

  // Into a new tensor, or into the call's destination if it has one.
  Tensor run();
  Tensor run(const Call& call);
  // The same, for a result that is known to hold this value throughout.
  Tensor fill(const Call& call, Scalar value);

  // These may be changed before running.
  DType common;        // What the inputs are converted to.
  int conditions = 0;  // How many leading inputs are bool, and are left so.
  Layout layout = Layout::ByAllInputs;

 private:
  DType result_dtype() const;
  Dims result_strides() const;
  Tensor output(const Call& call) const;
  void launch_into(const Tensor& out);

  const ElementwiseOp op_;
  const int count_, promoted_;
  Operand inputs_[kMaxArity];
  Dims shape_;
  Device* device_ = nullptr;
};

// The call's destination or a new tensor, holding op(inputs); all inputs are promoted.
Tensor apply(const Call& call, ElementwiseOp op, std::initializer_list<Operand> inputs);

}  // namespace rt::ops
