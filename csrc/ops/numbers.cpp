#include "ops/numbers.h"

namespace rt::ops {

using E = ElementwiseOp;

bool keeps_precision(Counterpart counterpart, ElementwiseOp op, int index) {
  if (op == E::div || op == E::div_trunc || op == E::div_floor) return index == 1;
  if (counterpart == Counterpart::Cpu) return op == E::mul && index == 1;
  return op == E::add || op == E::sub || op == E::mul;
}

StepWithNumber step_with_number(Counterpart counterpart, ElementwiseOp op, int index, Scalar number,
                                DType common) {
  if (counterpart == Counterpart::Gpu && op == E::div && index == 1) {
    return {E::mul, 1 / number.as<double>()};
  }
  if (!is_half(common) || keeps_precision(counterpart, op, index)) return {op, number};
  return {op, with_type(common, [&]<class T> { return cast<double>(number.as<T>()); })};
}

}  // namespace rt::ops
