// The way out to libm, for inputs that the vector algorithms do not cover.
#pragma once

#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA::math {

// Out of line, so that the calls do not make the hot loop spill its registers.
template <class T, class Function, class... Arguments>
__attribute__((noinline, cold)) Vec<T> recompute_lanes(typename Vec<T>::Mask lanes, Vec<T> result,
                                                       Function function, Arguments... arguments) {
  for (int lane = 0; lane < Vec<T>::kLanes; ++lane) {
    if (lanes.raw[lane]) result.raw[lane] = function(arguments[lane]...);
  }
  return result;
}

// `result`, with the scalar function's value in the rare lanes.
template <class T, class Function, class... Arguments>
RT_INLINE Vec<T> with_rare_lanes(typename Vec<T>::Mask rare, Vec<T> result, Function function,
                                 Arguments... arguments) {
  if (any(rare)) [[unlikely]] {
    return recompute_lanes(rare, result, function, arguments...);
  }
  return result;
}

}  // namespace rt::cpu::RT_ISA::math
