#pragma once

#include "common/elementwise_table.h"
#include "core/dtype.h"

namespace rt {

// Which dtypes an elementwise operation takes, and which it gives.
enum class DTypeRule {
  Arithmetic,  // integers and floats
  Math,        // anything; integers become the default float
  Floating,    // floats
  Comparison,  // anything; gives bool
  Bitwise,     // integers and bool
  Integer,     // integers
};

// Whether a functor under `rule` is ever computed in `dtype`.
constexpr bool computes_in(DTypeRule rule, DType dtype) {
  if (dtype == DType::Bool) return rule == DTypeRule::Bitwise;
  if (is_float(dtype)) return rule != DTypeRule::Bitwise && rule != DTypeRule::Integer;
  return dtype >= DType::Int32 && rule != DTypeRule::Math && rule != DTypeRule::Floating;
}

inline constexpr int kMaxArity = 5;

enum class ElementwiseOp {
#define RT_ROW(name, functor, rule, signature) name,
  RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
};

inline constexpr DTypeRule kDTypeRules[] = {
#define RT_ROW(name, functor, rule, signature) DTypeRule::rule,
    RT_ELEMENTWISE_TABLE(RT_ROW)
#undef RT_ROW
};
constexpr DTypeRule rule_of(ElementwiseOp op) { return kDTypeRules[static_cast<int>(op)]; }

// Whether it is likely to take many instructions, and not one or two.
constexpr bool is_costly(ElementwiseOp op) {
  return rule_of(op) == DTypeRule::Math || rule_of(op) == DTypeRule::Floating;
}

}  // namespace rt
