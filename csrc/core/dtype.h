#pragma once

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "core/half.h"

namespace rt {

// Ordered by kind (bool, integer, float), then by width.
enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
};
inline constexpr int kDTypeCount = 10;

// Calls `function.operator()<T>()` with the C++ type that stores `dtype`.
template <class Function>
constexpr decltype(auto) with_type(DType dtype, Function&& function) {
  switch (dtype) {
    case DType::Bool: return function.template operator()<bool>();
    case DType::UInt8: return function.template operator()<uint8_t>();
    case DType::Int8: return function.template operator()<int8_t>();
    case DType::Int16: return function.template operator()<int16_t>();
    case DType::Int32: return function.template operator()<int32_t>();
    case DType::Int64: return function.template operator()<int64_t>();
    case DType::Float16: return function.template operator()<Float16>();
    case DType::BFloat16: return function.template operator()<BFloat16>();
    case DType::Float32: return function.template operator()<float>();
    default: return function.template operator()<double>();
  }
}

template <class T>
inline constexpr DType dtype_of = [] {
  int index = 0;
  while (!with_type(DType(index), []<class U> { return std::is_same_v<const U, const T>; })) {
    ++index;
  }
  return DType(index);
}();

inline constexpr uint8_t kDTypeSizes[kDTypeCount] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
constexpr int64_t size_of(DType dtype) { return kDTypeSizes[static_cast<int>(dtype)]; }

constexpr bool is_float(DType dtype) { return dtype >= DType::Float16; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }

// The type in which arithmetic on `dtype` is done.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }

// Of a float dtype.
constexpr double largest_finite(DType dtype) {
  if (is_half(dtype)) return dtype == DType::Float16 ? 65504 : 0x1.fep127;
  return dtype == DType::Float32 ? FLT_MAX : DBL_MAX;
}

// torch's name for it: "float32".
constexpr const char* name_of(DType dtype) {
  constexpr const char* kNames[kDTypeCount] = {"bool",    "uint8",  "int8",    "int16",
                                               "int32",   "int64",  "float16", "bfloat16",
                                               "float32", "float64"};
  return kNames[static_cast<int>(dtype)];
}

// One element, converted as torch converts it.
template <class To, class From>
To cast(From value) {
  if constexpr (is_half(dtype_of<From>)) {
    return cast<To>(static_cast<float>(value));
  } else if constexpr (is_half(dtype_of<To>)) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, uint8_t> && std::is_floating_point_v<From>) {
    return static_cast<uint8_t>(static_cast<int64_t>(value));  // Negative numbers wrap around.
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace rt
