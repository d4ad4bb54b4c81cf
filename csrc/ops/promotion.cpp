#include "ops/promotion.h"

#include <cmath>
#include <limits>

namespace rt::ops {
namespace {

int kind_of(DType dtype) { return is_float(dtype) ? 2 : dtype != DType::Bool; }

}  // namespace

DType promote(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == DType::UInt8 && b == DType::Int8) return DType::Int16;
  if (a == DType::Float16 && b == DType::BFloat16) return DType::Float32;
  return b;
}

DType common_dtype(std::span<const Operand> operands, DType default_float) {
  // Bool is the bottom of the order, so it also stands for "none of this rank".
  DType by_rank[3] = {DType::Bool, DType::Bool, DType::Bool};
  for (const Operand& operand : operands) {
    const DType number = is_float(operand.number.dtype()) ? default_float : operand.number.dtype();
    DType& dtype = by_rank[!operand.tensor ? 2 : operand.tensor->rank() == 0];
    dtype = promote(dtype, operand.tensor ? operand.tensor->dtype() : number);
  }
  DType common = by_rank[0];
  for (DType lower : {by_rank[1], by_rank[2]}) {
    if (kind_of(lower) > kind_of(common)) common = lower;
  }
  return common;
}

bool can_store(DType from, DType to) { return kind_of(from) <= kind_of(to); }

bool fits(Scalar number, DType dtype) {
  const double value = number.as<double>();
  return with_type(dtype, [&]<class T> {
    if constexpr (is_float(dtype_of<T>)) {
      return std::abs(value) <= largest_finite(dtype) || !std::isfinite(value);
    } else {
      return dtype == DType::Bool || dtype == number.dtype() ||
             (value >= std::numeric_limits<T>::min() &&
              value <= std::min(double(std::numeric_limits<T>::max()), 0x1p62));
    }
  });
}

void require_same_dtype(std::initializer_list<const Tensor*> tensors) {
  for (const Tensor* tensor : tensors) {
    require(!tensor || tensor->dtype() == (*tensors.begin())->dtype(), "the dtypes differ");
  }
}

}  // namespace rt::ops
