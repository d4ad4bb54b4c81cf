// Python's rules for matching a call's arguments to a signature, for callers in any language.
#pragma once
#include <span>

#include "ops/op.h"

namespace rt::ops {

// In the table's order. Throws InvalidArgument if there is no operation of this name.
std::span<const Op* const> overloads_of(std::string_view name);

// Negative if no parameter has this name.
int index_of_parameter(const Signature& signature, std::string_view name);

// The kinds of parameter that take an int, and the int as such a parameter holds it.
inline constexpr unsigned kTakesInt = kInt | kInts;
inline Value integer_for(unsigned kinds, int64_t integer) {
  return kinds & kInts ? Value(Dims{integer}) : Value(Scalar(integer));
}

// One call's arguments, in the order of the parameters. Null where the default applies.
// Each method returns false if the call does not suit the signature.
template <class Object>
struct Matching {
  bool take_positional(const Signature& signature, std::span<Object* const> arguments) {
    if (std::ssize(arguments) > signature.positional) return false;
    std::ranges::copy(arguments, objects);
    return true;
  }

  // `index` is the parameter that the keyword names, or negative.
  bool take_keyword(int index, Object* argument) {
    if (index < 0 || objects[index]) return false;
    objects[index] = argument;
    return true;
  }

  // `is_of(kinds, argument)` says whether an argument is of one of these kinds.
  template <class IsOf>
  bool is_complete(const Signature& signature, const IsOf& is_of) const {
    for (size_t i = 0; i < signature.parameters.size(); ++i) {
      const Parameter& parameter = signature.parameters[i];
      if (objects[i] ? !is_of(parameter.kinds, objects[i]) : !parameter.fallback) return false;
    }
    return true;
  }

  Object* objects[kMaxParameters] = {};
};

}  // namespace rt::ops
