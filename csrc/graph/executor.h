// Runs a plan. All that a run changes is in its slots, so threads can share the plan.
#pragma once

#include "graph/plan.h"

namespace rt::graph {

struct Slot {
  ops::Value value;
  // The host's object for this value, or for the tensor whose memory this one views.
  std::shared_ptr<void> object;
  bool is_view = false;  // Which of the two it is.
  bool opaque = false;   // Only the host understands the object.
  // For a view of part of one of our buffers: a tensor that spans all of it.
  std::shared_ptr<const Tensor> whole = nullptr;
};

// The program that runs the graph, and that takes whatever step the kernels cannot.
class Host {
 public:
  virtual Slot run(int step, std::span<Slot> slots) = 0;
  // If it watches, it is told before and after a step is offered to the kernels, and whether one
  // ran.
  virtual bool watches_steps() const { return false; }
  virtual void begin_step(int /*step*/) {}
  virtual void end_step(int /*step*/, bool /*launched*/) {}
  // Between steps, the host may ask for a moment of its own, with the threads at rest.
  virtual bool wants_pause() { return false; }
  virtual void pause() {}

 protected:
  ~Host() = default;
};

// `slots` has one for each of the plan's, with the inputs filled in.
void execute(const Plan& plan, std::span<Slot> slots, DType default_float, Host& host);

}  // namespace rt::graph
