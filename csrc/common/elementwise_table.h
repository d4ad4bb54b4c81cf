// Every elementwise operation: ROW(name, functor, dtype rule, signature).
//
// The functor (common/functors.h) receives the signature's arguments in order, and the rule
// (common/elementwise_op.h) says which dtypes it takes and gives. Parameters typed `number` alone
// take no part in type promotion. A row with a signature needs nothing else to be routed from
// torch and fused in graphs. One with none is launched by an operation of csrc/ops.
#pragma once

// clang-format off
#define RT_ELEMENTWISE_TABLE(ROW) \
  ROW(add,          Add,         Arithmetic, "input: operand, other: operand, *, alpha: number = 1") \
  ROW(sub,          Subtract,    Arithmetic, "input: operand, other: operand, *, alpha: number = 1") \
  ROW(mul,          Multiply,    Arithmetic, "input: operand, other: operand") \
  ROW(neg,          Negate,      Arithmetic, "input: tensor") \
  ROW(abs,          Abs,         Arithmetic, "input: tensor") \
  ROW(sign,         Sign,        Arithmetic, "input: tensor") \
  ROW(square,       Square,      Arithmetic, "input: tensor") \
  ROW(maximum,      Maximum,     Arithmetic, "input: tensor, other: tensor") \
  ROW(minimum,      Minimum,     Arithmetic, "input: tensor, other: tensor") \
  ROW(clamp_min,    ClampMin,    Arithmetic, "") \
  ROW(clamp_max,    ClampMax,    Arithmetic, "") \
  ROW(clamp,        Clamp,       Arithmetic, "") \
  ROW(relu,         Relu,        Arithmetic, "input: tensor") \
  ROW(relu6,        Relu6,       Arithmetic, "") \
  ROW(ceil,         Ceil,        Arithmetic, "input: tensor") \
  ROW(floor,        Floor,       Arithmetic, "input: tensor") \
  ROW(round,        Round,       Arithmetic, "input: tensor") \
  ROW(trunc,        Trunc,       Arithmetic, "input: tensor") \
  ROW(div_trunc,    DivideTrunc, Arithmetic, "") \
  ROW(div_floor,    DivideFloor, Arithmetic, "") \
  ROW(fmod,         Fmod,        Arithmetic, "") \
  ROW(remainder,    Remainder,   Arithmetic, "") \
  ROW(pow,          Power,       Arithmetic, "") \
  ROW(cube,         Cube,        Arithmetic, "") \
  ROW(where,        Where,       Arithmetic, "") \
  ROW(div,          Divide,      Math,       "input: operand, other: operand") \
  ROW(reciprocal,   Reciprocal,  Math,       "input: tensor") \
  ROW(atan2,        Atan2,       Math,       "input: tensor, other: tensor") \
  ROW(exp,          Exp,         Math,       "input: tensor") \
  ROW(expm1,        Expm1,       Math,       "input: tensor") \
  ROW(log,          Log,         Math,       "input: tensor") \
  ROW(log1p,        Log1p,       Math,       "input: tensor") \
  ROW(sqrt,         Sqrt,        Math,       "input: tensor") \
  ROW(rsqrt,        Rsqrt,       Math,       "input: tensor") \
  ROW(erf,          Erf,         Math,       "input: tensor") \
  ROW(lgamma,       Lgamma,      Math,       "input: tensor") \
  ROW(sin,          Sin,         Math,       "input: tensor") \
  ROW(cos,          Cos,         Math,       "input: tensor") \
  ROW(tan,          Tan,         Math,       "input: tensor") \
  ROW(asin,         Asin,        Math,       "input: tensor") \
  ROW(acos,         Acos,        Math,       "input: tensor") \
  ROW(atan,         Atan,        Math,       "input: tensor") \
  ROW(sinh,         Sinh,        Math,       "input: tensor") \
  ROW(cosh,         Cosh,        Math,       "input: tensor") \
  ROW(tanh,         Tanh,        Math,       "input: tensor") \
  ROW(asinh,        Asinh,       Math,       "input: tensor") \
  ROW(acosh,        Acosh,       Math,       "input: tensor") \
  ROW(atanh,        Atanh,       Math,       "input: tensor") \
  ROW(sigmoid,      Sigmoid,     Math,       "input: tensor") \
  ROW(frac,         Fraction,    Floating,   "input: tensor") \
  ROW(logaddexp,    LogAddExp,   Floating,   "input: tensor, other: tensor") \
  ROW(lerp,         Lerp,        Floating,   "") \
  ROW(addcmul,      AddProduct,  Floating,   "input: tensor, tensor1: tensor, tensor2: tensor, *, value: number = 1") \
  ROW(addcdiv,      AddQuotient, Floating,   "input: tensor, tensor1: tensor, tensor2: tensor, *, value: number = 1") \
  ROW(leaky_relu,   LeakyRelu,   Floating,   "input: tensor, negative_slope: number = 0.01") \
  ROW(elu,          Elu,         Floating,   "input: tensor, alpha: number = 1") \
  ROW(gelu,         Gelu,        Floating,   "input: tensor") \
  ROW(gelu_tanh,    GeluTanh,    Floating,   "") \
  ROW(silu,         Silu,        Floating,   "input: tensor") \
  ROW(mish,         Mish,        Floating,   "input: tensor") \
  ROW(hardsigmoid,  HardSigmoid, Floating,   "input: tensor") \
  ROW(hardswish,    HardSwish,   Floating,   "input: tensor") \
  ROW(softplus,     Softplus,    Floating,   "input: tensor, beta: number = 1, threshold: number = 20") \
  ROW(blend,        Blend,       Floating,   "") \
  ROW(scale_shift,  ScaleShift,  Floating,   "") \
  ROW(norm_scale,   NormScale,   Floating,   "") \
  ROW(eq,           Equal,       Comparison, "input: tensor, other: operand") \
  ROW(ne,           NotEqual,    Comparison, "input: tensor, other: operand") \
  ROW(lt,           Less,        Comparison, "input: tensor, other: operand") \
  ROW(le,           AtMost,      Comparison, "input: tensor, other: operand") \
  ROW(gt,           Greater,     Comparison, "input: tensor, other: operand") \
  ROW(ge,           AtLeast,     Comparison, "input: tensor, other: operand") \
  ROW(isclose,      IsClose,     Comparison, "") \
  ROW(bitwise_and,  And,         Bitwise,    "input: operand, other: operand") \
  ROW(bitwise_or,   Or,          Bitwise,    "input: operand, other: operand") \
  ROW(bitwise_xor,  Xor,         Bitwise,    "input: operand, other: operand") \
  ROW(bitwise_not,  Not,         Bitwise,    "input: tensor") \
  ROW(bitwise_left_shift,  ShiftLeft,  Integer, "input: operand, other: operand") \
  ROW(bitwise_right_shift, ShiftRight, Integer, "input: operand, other: operand")
// clang-format on
