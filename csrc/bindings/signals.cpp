#include "bindings/signals.h"

#include <pthread.h>

#include <ctime>

namespace rt::bindings {
namespace {

unsigned long main_thread;

bool on_main_thread() { return PyThread_get_thread_ident() == main_thread; }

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

void find_main_thread() {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  // A forked child's only thread is its main one.
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
}

SignalTimer::SignalTimer()
    : due_at_(on_main_thread() ? milliseconds() + kMillisecondsBetweenChecks : INT64_MAX) {}

bool SignalTimer::is_due() {
  if (milliseconds() < due_at_) return false;
  *this = {};
  return true;
}

}  // namespace rt::bindings
