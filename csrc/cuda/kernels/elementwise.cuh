#pragma once

#include "common/functors.h"
#include "cuda/kernels/map.cuh"

namespace rt::cuda {

// How many inputs a functor takes; 0 if it is not computed in float32.
template <class Functor, DTypeRule Rule>
inline constexpr int kArity = computes_in(Rule, DType::Float32) ? functors::kArity<Functor> : 0;

// The results replace the first input.
template <class Functor, int Inputs, int Count>
RT_DEVICE void apply_functor(float (&values)[Inputs][Count]) {
  [&]<int... Input>(std::integer_sequence<int, Input...>) {
#pragma unroll
    for (int k = 0; k < Count; ++k) values[0][k] = Functor::apply(Float(values[Input][k])...).value;
  }(std::make_integer_sequence<int, functors::kArity<Functor>>{});
}

// The same for an operation that is chosen at run time, and takes from `Fewest` to `Inputs`.
template <int Fewest, int Inputs, int Count>
RT_DEVICE void apply_operation(ElementwiseOp op, float (&values)[Inputs][Count]) {
  switch (op) {
#define RT_ROW(name, functor, rule, signature)                                       \
  case ElementwiseOp::name:                                                          \
    if constexpr (constexpr int kTakes = kArity<functors::functor, DTypeRule::rule>; \
                  kTakes >= Fewest && kTakes <= Inputs) {                            \
      apply_functor<functors::functor>(values);                                      \
    }                                                                                \
    break;
    RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
  }
}

// Does what it can of an operation in 16-byte accesses, and returns the number of elements done.
uint32_t elementwise_in_packs(ElementwiseOp op, const Walk& walk);

}  // namespace rt::cuda
