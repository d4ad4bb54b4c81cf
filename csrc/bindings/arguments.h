// Matches a Python call to an operation's signature.
#pragma once

#include "bindings/placement.h"
#include "bindings/routes.h"

namespace rt::bindings {

// Borrowed Python objects, in the order of the parameters. Null where the default applies.
struct Arguments {
  PyObject* objects[ops::kMaxParameters] = {};
  nb::object made[ops::kMaxParameters];  // The tuples made for `*ints` and `tensors` parameters.
  PyObject* destination = nullptr;       // From `out=`, `inplace=True` or an in-place method.
  bool in_place = false;
};

// Looks only at the arguments' types. False if they do not suit this overload.
bool match(const Route& route, const Overload& overload, PyObject* args, PyObject* kwargs,
           Arguments& arguments);

// Fills `call`, and notes whether any tensor requires a gradient if `watch_gradients`.
class Converter {
 public:
  Converter(const ops::Op& op, bool watch_gradients) : op_(op), watch_gradients_(watch_gradients) {}

  FallbackReason convert(const Arguments& arguments, ops::Call& call);

  Placement placement;
  bool needs_gradient = false;
  bool any_array_on_host = false;  // A tensor of no dimensions does not count.
  bool asks_for_host = false;      // By name, which moves a result. `tensor.device` does not.
  int64_t elements = 0;            // In all the tensors, and in any shapes asked for.

 private:
  FallbackReason convert(PyObject* object, unsigned kinds, ops::Value& value);
  FallbackReason convert(PyObject* object, Tensor& tensor);

  const ops::Op& op_;
  const bool watch_gradients_;
  bool all_float_ = true;
};

}  // namespace rt::bindings
