// What the profilers are told of one run of a graph.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <optional>

#include "bindings/torch_profiler.h"
#include "graph/plan.h"

namespace rt::bindings {

// Steps run without the GIL, so their times wait here until `flush`.
class StepLog {
 public:
  // `report` is None unless the thread is inside `rt.profile`.
  explicit StepLog(nb::handle report) : report_(report) {
    if (torch_is_profiling()) graph_event_.emplace("graph");
  }

  bool is_timing() const { return !report_.is_none(); }
  bool is_wanted() const { return is_timing() || graph_event_; }

  void begin(const graph::Step& step) {
    if (graph_event_ && step.op && step.op->family != OpFamily::Metadata)
      step_event_.emplace(step.op->name);
    start_ = now();
  }

  void end(int step, bool launched) {
    if (launched && is_timing()) times_.emplace_back(step, start_, now());
    step_event_.reset();
  }

  // With the GIL.
  void flush() {
    if (!times_.empty()) call(report_, nb::make_tuple(std::exchange(times_, {})).ptr());
  }

 private:
  // The clock of Python's `time.monotonic_ns`.
  static int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  const nb::handle report_;
  std::optional<TorchEvent> graph_event_, step_event_;
  int64_t start_ = 0;
  std::vector<std::tuple<int, int64_t, int64_t>> times_;
};

}  // namespace rt::bindings
