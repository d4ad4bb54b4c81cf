// Python runs its signal handlers, such as Ctrl-C's, only when asked to while native code runs.
#pragma once

#include "bindings/torch.h"

namespace rt::bindings {

// Call it at import.
void find_main_thread();

// Tells a long native run, which does not hold the GIL, when to let Python handle its signals.
class SignalTimer {
 public:
  SignalTimer();
  // True ten times a second, and only on the main thread: Python handles signals on no other.
  bool is_due();

 private:
  int64_t due_at_;
};

// Runs Python's handlers for the signals that have arrived, and throws what they raise.
inline void handle_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace rt::bindings
