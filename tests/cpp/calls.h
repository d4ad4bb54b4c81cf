#pragma once

#include "ops/matching.h"
#include "tensors.h"

namespace rt::testing {

// Runs an operation as a graph does: with all of its arguments in order, and a destination.
inline void run_into(const Tensor& destination, std::string_view name,
                     std::initializer_list<ops::Value> arguments) {
  ops::Call call;
  for (const ops::Value& argument : arguments) call.values[call.count++] = argument;
  call.destination = destination;
  ops::overloads_of(name).front()->run(call);
}

}  // namespace rt::testing
