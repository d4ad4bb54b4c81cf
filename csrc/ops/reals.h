// A parameter of the kind `reals` takes a list of numbers. Its value is Dims of their doubles'
// bits.
#pragma once

#include <bit>
#include <cstdint>

namespace rt::ops {

inline int64_t pack_real(double real) { return std::bit_cast<int64_t>(real); }
inline double unpack_real(int64_t bits) { return std::bit_cast<double>(bits); }

}  // namespace rt::ops
