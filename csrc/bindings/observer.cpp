#include "bindings/observer.h"

namespace rt::bindings {

void Observation::report(nb::handle name, FallbackReason reason) const {
  const nb::object notify = nb::borrow(notify_);  // It may be removed while it runs.
  if (!notify) return;
  const nb::object why = reason ? nb::object(nb::str(reason)) : nb::none();
  call(notify, nb::make_tuple(name, why, timer_).ptr());
}

nb::object Observation::time_slowly(const std::function<nb::object()>& body) {
  const nb::tuple nothing;
  const nb::object timer = call(nb::object(nb::borrow(start_timer_)), nothing.ptr());
  if (timer.is_none()) return body();
  const nb::object stop = timer.attr("stop");
  timer_ = timer;
  // Not in a destructor, which would have to swallow a Ctrl-C that arrives while Python runs.
  nb::object result;
  try {
    result = body();
  } catch (const std::exception&) {
    call(stop, nothing.ptr());
    throw;
  }
  call(stop, nothing.ptr());
  return result;
}

void Observation::define(nb::module_& module) {
  module.def("set_observer", [](nb::callable notify, nb::callable start_timer) {
    Py_XSETREF(start_timer_, start_timer.release().ptr());
    Py_XSETREF(notify_, notify.release().ptr());
  });
  module.def("remove_observer", [] { Py_CLEAR(notify_); });
}

}  // namespace rt::bindings
