// Graphs built by hand, and a host for them.
#pragma once

#include "graph/executor.h"
#include "graph/overloads.h"

namespace rt::testing {

using namespace graph;

// The operation's first parameters are read from `slots`, and the rest are `literals`.
inline Step step_of(std::string_view name, std::vector<int> slots,
                    std::vector<ops::Value> literals = {}) {
  Step step;
  step.op = overloads_named(name).front();
  for (int slot : slots) {
    step.bindings.push_back({int(step.bindings.size()), Binding::kWhole, slot});
  }
  literals.insert(literals.begin(), slots.size(), {});
  step.literals = std::make_shared<std::vector<ops::Value>>(literals);
  step.reads = std::move(slots);
  return step;
}

// Answers each step that it is given with the number 7.
struct CountingHost final : Host {
  Slot run(int step, std::span<Slot>) override {
    taken.push_back(step);
    return {.value = Scalar(7), .object = nullptr};
  }
  bool watches_steps() const override { return true; }
  void end_step(int, bool launched) override { native += launched; }

  std::vector<int> taken;
  int native = 0;
};

}  // namespace rt::testing
