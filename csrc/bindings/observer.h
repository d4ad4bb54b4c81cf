// Tells `rt.profile` and `rt.strict` about eager calls. remotetensor/profiler listens.
#pragma once

#include "bindings/torch.h"
#include "core/error.h"

namespace rt::bindings {

// What is known of one call. It belongs to the name that it is reported under.
class Observation {
 public:
  // Whether any thread is inside a profile or strict().
  static bool is_wanted() { return notify_; }

  // Runs the call, and times it if its thread is inside a profile.
  template <class Body>
  nb::object time(const Body& body) {
    if (!is_wanted()) [[likely]]
      return body();
    return time_slowly(body);
  }

  // A null reason says that a kernel has run. Inside strict(), any other throws.
  void report(nb::handle name, FallbackReason reason) const;

  static void define(nb::module_& module);

 private:
  nb::object time_slowly(const std::function<nb::object()>& body);

  static inline PyObject *notify_ = nullptr, *start_timer_ = nullptr;
  nb::handle timer_ = Py_None;
};

}  // namespace rt::bindings
