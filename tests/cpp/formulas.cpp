#include "formulas.h"

#include <utility>

#include "harness.h"
#include "plain_number.h"

namespace rt::testing {
namespace {

template <class Functor, DTypeRule Rule, class T, DType Compute>
double apply_in(const Arguments& arguments) {
  if constexpr (computes_in(Rule, Compute)) {
    return [&]<size_t... Index>(std::index_sequence<Index...>) {
      return Functor::apply(Plain<T>(arguments[Index])...).value;
    }(std::make_index_sequence<functors::kArity<Functor>>{});
  }
  throw Failure{message("the functor is not computed in ", name_of(Compute))};
}

template <class Functor, DTypeRule Rule>
double apply(DType compute, const Arguments& arguments) {
  using enum DType;
  if (is_float(compute)) return apply_in<Functor, Rule, double, Float64>(arguments);
  if (compute == Bool) return apply_in<Functor, Rule, uint8_t, Bool>(arguments);
  if (compute == Int32) return apply_in<Functor, Rule, int32_t, Int32>(arguments);
  return apply_in<Functor, Rule, int64_t, Int64>(arguments);
}

}  // namespace

double formula(ElementwiseOp op, DType compute, const Arguments& arguments) {
  static constexpr double (*kFormulas[])(DType, const Arguments&) = {
#define ROW(name, functor, rule, signature) apply<functors::functor, DTypeRule::rule>,
      RT_ELEMENTWISE_TABLE(ROW)
#undef ROW
  };
  return kFormulas[int(op)](compute, arguments);
}

}  // namespace rt::testing
