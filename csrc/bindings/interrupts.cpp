#include "bindings/interrupts.h"

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <ctime>
#include <utility>

namespace rt::bindings {
namespace {

unsigned long main_thread;

bool on_main_thread() { return PyThread_get_thread_ident() == main_thread; }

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

// A forked child's only thread is its main one. It may never leave the blocks that were open.
void start_afresh_in_child() {
  main_thread = PyThread_get_thread_ident();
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

// It is read after each of a graph's steps, so speed matters and precision does not.
int64_t milliseconds() {
  timespec now;
#ifdef CLOCK_MONOTONIC_COARSE
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

// Taking the GIL from a busy thread costs 5 ms.
constexpr int64_t kMillisecondsBetweenChecks = 100;

}  // namespace

SignalTimer::SignalTimer()
    : due_at_(on_main_thread() ? milliseconds() + kMillisecondsBetweenChecks : INT64_MAX) {}

bool SignalTimer::is_due() {
  if (milliseconds() < due_at_) return false;
  *this = {};
  return true;
}

void define_interrupts(nb::module_& module) {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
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
