// Elementary functions of Vec<float> and Vec<double>.
//
// They follow C's libm for NaN, infinities, signed zeros, subnormal numbers and overflow, but
// errno and the floating-point flags mean nothing afterwards. A lane's result never
// depends on the other lanes. test_math_accuracy.py holds each function's error bound.
#pragma once

#include "cpu/math/exponential.h"
#include "cpu/math/hyperbolic.h"
#include "cpu/math/inverse_trigonometric.h"
#include "cpu/math/logarithm.h"
#include "cpu/math/power.h"
#include "cpu/math/remainder.h"
#include "cpu/math/special.h"
#include "cpu/math/trigonometric.h"

namespace rt::cpu::RT_ISA {

using math::acos;
using math::acosh;
using math::asin;
using math::asinh;
using math::atan;
using math::atan2;
using math::atanh;
using math::cos;
using math::cosh;
using math::erf;
using math::exp;
using math::expm1;
using math::fmod;
using math::lgamma;
using math::log;
using math::log1p;
using math::normal_cdf;
using math::pow;
using math::sin;
using math::sinh;
using math::tan;
using math::tanh;

}  // namespace rt::cpu::RT_ISA
