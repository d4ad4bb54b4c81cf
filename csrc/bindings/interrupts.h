// Ctrl-C. Python raises KeyboardInterrupt between any two calls, even as `__exit__` begins, so no
// Python code can make sure of its own cleanup. And it raises nothing while native code runs.
#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// Tells a long native run, which does not hold the GIL, when to let Python handle its signals.
class SignalTimer {
 public:
  SignalTimer();
  // True ten times a second, and only on the thread that Python handles signals on.
  bool is_due();

 private:
  int64_t due_at_;
};

// Runs Python's handlers for the signals that have arrived, and throws what they raise.
inline void handle_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Adds the functions that remotetensor/interrupts.py is made of.
void define_interrupts(nb::module_& module);

}  // namespace rt::bindings
