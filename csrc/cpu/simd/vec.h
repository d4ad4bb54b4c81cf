// One SIMD register of T, on the compiler's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "cpu/simd/isa.h"

namespace rt::cpu::RT_ISA {

template <class T, int Lanes>
struct RawVectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, int Lanes = kVectorBytes / sizeof(T)>
using RawVector = typename RawVectorOf<T, Lanes>::type;

// The signed integer as wide as T.
template <class T>
using IntegerOf = std::conditional_t<sizeof(T) == 8, int64_t,
                                     std::conditional_t<sizeof(T) == 4, int32_t, int8_t>>;

// The result of a comparison: all bits of a lane set, or none.
template <class Integer>
struct LaneMask {
  RawVector<Integer> raw;

  friend RT_INLINE LaneMask operator&(LaneMask a, LaneMask b) { return {a.raw & b.raw}; }
  friend RT_INLINE LaneMask operator|(LaneMask a, LaneMask b) { return {a.raw | b.raw}; }
  friend RT_INLINE LaneMask operator^(LaneMask a, LaneMask b) { return {a.raw ^ b.raw}; }
  friend RT_INLINE LaneMask operator!(LaneMask a) { return {~a.raw}; }
};

template <class T>
struct Vec {
  using Element = T;
  using Raw = RawVector<T>;
  using Mask = LaneMask<IntegerOf<T>>;
  using Integers = Vec<IntegerOf<T>>;
  static constexpr int kLanes = kVectorBytes / sizeof(T);

  Raw raw;

  Vec() = default;
  RT_INLINE Vec(Raw lanes) : raw(lanes) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  RT_INLINE Vec(Number value) : raw(static_cast<T>(value) - Raw{}) {}

  static RT_INLINE Vec load(const T* source) { return *reinterpret_cast<const Unaligned*>(source); }
  RT_INLINE void store(T* target) const { *reinterpret_cast<Unaligned*>(target) = raw; }

  // 0, 1, 2, ...
  static RT_INLINE Vec lane_numbers() {
    return []<int... Lane>(std::integer_sequence<int, Lane...>) {
      return Raw{static_cast<T>(Lane)...};
    }(std::make_integer_sequence<int, kLanes>{});
  }

  RT_INLINE T operator[](int lane) const { return raw[lane]; }

  friend RT_INLINE Vec operator-(Vec a) { return -a.raw; }
  friend RT_INLINE Vec operator+(Vec a, Vec b) { return a.raw + b.raw; }
  friend RT_INLINE Vec operator-(Vec a, Vec b) { return a.raw - b.raw; }
  friend RT_INLINE Vec operator*(Vec a, Vec b) { return a.raw * b.raw; }
  friend RT_INLINE Vec operator/(Vec a, Vec b) { return a.raw / b.raw; }

  // Integers only.
  friend RT_INLINE Vec operator%(Vec a, Vec b) { return a.raw % b.raw; }
  friend RT_INLINE Vec operator~(Vec a) { return ~a.raw; }
  friend RT_INLINE Vec operator&(Vec a, Vec b) { return a.raw & b.raw; }
  friend RT_INLINE Vec operator|(Vec a, Vec b) { return a.raw | b.raw; }
  friend RT_INLINE Vec operator^(Vec a, Vec b) { return a.raw ^ b.raw; }
  friend RT_INLINE Vec operator<<(Vec a, Vec b) { return a.raw << b.raw; }
  friend RT_INLINE Vec operator>>(Vec a, Vec b) { return a.raw >> b.raw; }
  friend RT_INLINE Vec operator<<(Vec a, int bits) { return a.raw << bits; }
  friend RT_INLINE Vec operator>>(Vec a, int bits) { return a.raw >> bits; }

  friend RT_INLINE Mask operator==(Vec a, Vec b) { return mask(a.raw == b.raw); }
  friend RT_INLINE Mask operator!=(Vec a, Vec b) { return mask(a.raw != b.raw); }
  friend RT_INLINE Mask operator<(Vec a, Vec b) { return mask(a.raw < b.raw); }
  friend RT_INLINE Mask operator<=(Vec a, Vec b) { return mask(a.raw <= b.raw); }
  friend RT_INLINE Mask operator>(Vec a, Vec b) { return mask(a.raw > b.raw); }
  friend RT_INLINE Mask operator>=(Vec a, Vec b) { return mask(a.raw >= b.raw); }

  friend RT_INLINE Vec select(Mask condition, Vec if_set, Vec if_clear) {
    return condition.raw < 0 ? if_set.raw : if_clear.raw;
  }

 private:
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));

  template <class Comparison>
  static RT_INLINE Mask mask(Comparison result) {
    return {reinterpret_cast<RawVector<IntegerOf<T>>>(result)};
  }
};

// Calls body(0) to body(Count - 1) without a loop, so that arrays of vectors stay in registers.
// The caller must be [[gnu::flatten]], which GCC does not carry through an RT_INLINE function.
template <int Count, class Body>
inline void unrolled(const Body& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (body(I), ...);
  }(std::make_integer_sequence<int, Count>{});
}

// The same bits, read as lanes of another type.
template <class To, class From>
RT_INLINE Vec<To> bit_cast(Vec<From> x) {
  return reinterpret_cast<RawVector<To>>(x.raw);
}

// static_cast of every lane, between types of one width.
template <class To, class From>
RT_INLINE Vec<To> convert(Vec<From> x) {
  return __builtin_convertvector(x.raw, RawVector<To>);
}

// Applies a scalar function lane by lane: slow, for rare inputs.
template <class Function, class T, class... More>
RT_INLINE Vec<T> per_lane(Function function, Vec<T> x, More... more) {
  for (int lane = 0; lane < Vec<T>::kLanes; ++lane) x.raw[lane] = function(x[lane], more[lane]...);
  return x;
}

template <class T>
RT_INLINE typename Vec<T>::Mask is_nan(Vec<T> x) {
  return x != x;
}

template <class T>
RT_INLINE Vec<T> abs(Vec<T> x) {
  if constexpr (std::is_floating_point_v<T>) {
    return bit_cast<T>(bit_cast<IntegerOf<T>>(x) & std::numeric_limits<IntegerOf<T>>::max());
  } else {
    return select(x < 0, -x, x);
  }
}

template <class T>
RT_INLINE Vec<T> copysign(Vec<T> magnitude, Vec<T> sign) {
  using Integer = IntegerOf<T>;
  return bit_cast<T>(bit_cast<Integer>(abs(magnitude)) |
                     (bit_cast<Integer>(sign) & std::numeric_limits<Integer>::min()));
}

// Lane i moves to lane i ^ Distance.
template <int Distance, class T>
RT_INLINE Vec<T> swap_lanes(Vec<T> x) {
  return [x]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Vec<T>(__builtin_shufflevector(x.raw, x.raw, (Lane ^ Distance)...));
  }(std::make_integer_sequence<int, Vec<T>::kLanes>{});
}

// Folds all lanes into one value, as a tree.
template <int Distance = 1, class T, class Combine>
RT_INLINE T fold_lanes(Vec<T> x, Combine combine) {
  if constexpr (Distance == Vec<T>::kLanes) {
    return x[0];
  } else {
    return fold_lanes<2 * Distance>(combine(x, swap_lanes<Distance>(x)), combine);
  }
}

template <class T>
RT_INLINE T sum_lanes(Vec<T> x) {
  return fold_lanes(x, [](Vec<T> a, Vec<T> b) { return a + b; });
}

}  // namespace rt::cpu::RT_ISA
