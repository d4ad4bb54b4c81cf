#include "bindings/interrupts.h"

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <utility>

#include "bindings/signals.h"

namespace rt::bindings {
namespace {

// The press that is no longer held back, so that code that hangs can still be stopped.
constexpr int kLastPress = 3;

int holds = 0;  // Only the main thread's count.
std::atomic<int> presses = 0;
struct sigaction usual_action;

void pass_presses_on() {
  sigaction(SIGINT, &usual_action, nullptr);
  if (presses.exchange(0) > 0) raise(SIGINT);
}

void count_presses() {
  struct sigaction counting = {};
  counting.sa_handler = [](int) {
    if (++presses == kLastPress) pass_presses_on();
  };
  sigaction(SIGINT, &counting, &usual_action);
}

void hold() {
  if (!on_main_thread() || holds++ > 0) return;
  count_presses();
  presses += PyOS_InterruptOccurred();  // One that Python has yet to act on.
}

// Python raises at its next check, which is inside a `with` block that this has just opened.
void release() {
  if (on_main_thread() && holds > 0 && --holds == 0) pass_presses_on();
}

void allow_interrupt() {
  if (!on_main_thread() || presses == 0) return;
  pass_presses_on();
  count_presses();
  handle_signals();
}

// A forked child may never leave the blocks that were open.
void start_afresh_in_child() {
  presses = 0;
  if (std::exchange(holds, 0) > 0) pass_presses_on();
}

struct InterruptsHeld {};

PyObject* call_held(PyObject* function, PyObject* args, PyObject* kwargs) {
  hold();
  PyObject* const result = PyObject_Call(function, args, kwargs);
  release();
  return result;
}

PyMethodDef call_held_definition{"uninterrupted",
                                 reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_held)),
                                 METH_VARARGS | METH_KEYWORDS, nullptr};

}  // namespace

void define_interrupts(nb::module_& module) {
  pthread_atfork(nullptr, nullptr, start_afresh_in_child);
  nb::class_<InterruptsHeld>(module, "InterruptsHeld")
      .def(nb::init<>())
      .def("__enter__", [](InterruptsHeld&) { hold(); })
      .def("__exit__", [](InterruptsHeld&, nb::args) { release(); });
  module.def("uninterrupted", [](nb::callable function) {
    const nb::object held = checked(PyCFunction_New(&call_held_definition, function.ptr()));
    return checked(PyInstanceMethod_New(held.ptr()));
  });
  module.def("allow_interrupt", allow_interrupt);
}

}  // namespace rt::bindings
