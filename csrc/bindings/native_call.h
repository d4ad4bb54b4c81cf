// The checks that precede every kernel of an eager call.
#pragma once

#include "bindings/exchange.h"
#include "bindings/routes.h"

namespace rt::bindings {

struct Attempt {
  nb::object result;      // Null if the call must fall back.
  bool launched = false;  // False if there was nothing to do.
  FallbackReason reason = nullptr;
  bool needs_gradient = false;  // Whether that is why. The arguments may still be invalid.
  bool mixes_discrete_and_host = false;
  bool is_invalid = false;  // Torch is expected to reject it, and writes nothing if it does not.
  std::string message;      // Holds the text of a reason that came as an exception.
};

// Why no kernel may run on this thread now, whatever its arguments.
FallbackReason active_mode();

// Runs the call natively unless something keeps the result from being torch's. Torch functions
// are disabled.
void try_native(const Route& route, PyObject* args, PyObject* kwargs, Attempt& attempt);

}  // namespace rt::bindings
