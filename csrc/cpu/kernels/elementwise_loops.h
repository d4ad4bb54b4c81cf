#pragma once

#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_ISA {

// Rows of whole vectors that a loop reads or writes. Strides count elements.
template <class T>
struct Stream {
  T* data;
  int64_t row_stride;
  int64_t step;  // From one vector to the next: the lane count, or 0 to read the same one again.
};

// streams[0] is the output, and the functor's arguments follow.
template <class T>
using ElementwiseLoop = void (*)(const Stream<T>* streams, int64_t rows, int64_t vectors);

// Null if the operation is never computed in T.
template <class T>
ElementwiseLoop<T> elementwise_loop(ElementwiseOp op);

}  // namespace rt::cpu::RT_ISA
