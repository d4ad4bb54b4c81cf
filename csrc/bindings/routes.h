// Where each torch function goes. remotetensor/dispatch fills the table.
#pragma once

#include <string>
#include <vector>

#include "bindings/torch.h"
#include "ops/op.h"

namespace rt::bindings {

// Whether a profile reports a call that torch runs.
enum class Reported {
  Always,
  Never,            // views and metadata
  UnlessUnchanged,  // conversions, which often return their input
  UnlessView,       // indexing
};

struct Overload {
  const ops::Op* op;
  std::vector<nb::object> keywords;  // The parameters' names, interned.
};

Overload overload_of(const ops::Op& op);

// Routes are never destroyed: a call in flight on another thread may hold one.
struct Route {
  nb::object name;
  Reported reported = Reported::Always;

  std::vector<Overload> overloads;
  bool differentiable = true;  // False if the result never needs a gradient.
  bool in_place = false;
  bool swapped = false;    // The function's first two arguments are the operation's, reversed.
  nb::object result_type;  // Makes a (values, indices) pair.

  // Python functions that take the call's arguments and may return NotImplemented.
  nb::object handler;   // Tried before anything else.
  nb::object gradient;  // Tried when only the need for a gradient keeps the kernel from running.
};

// Null for a function that nothing is known about.
const Route* find_route(PyObject* function);

void define_routes(nb::module_& module);

}  // namespace rt::bindings
