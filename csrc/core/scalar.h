#pragma once

#include "core/dtype.h"

namespace rt {

// A number as Python has them: a bool, a 64-bit integer or a double.
class Scalar {
 public:
  Scalar() : Scalar(0) {}
  Scalar(bool value) : dtype_(DType::Bool), integer_(value) {}
  Scalar(int value) : Scalar(int64_t{value}) {}
  Scalar(int64_t value) : dtype_(DType::Int64), integer_(value) {}
  Scalar(double value) : dtype_(DType::Float64), real_(value) {}

  DType dtype() const { return dtype_; }

  template <class T>
  T as() const {
    return is_float(dtype_) ? cast<T>(real_) : cast<T>(integer_);
  }

 private:
  DType dtype_;
  union {
    int64_t integer_;
    double real_;
  };
};

}  // namespace rt
