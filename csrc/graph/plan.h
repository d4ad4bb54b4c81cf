// A graph, ready to run: steps that read and write numbered slots. It holds no shapes. Each
// operation works out its result's as it runs, so one plan serves a cache that grows every call.
#pragma once

#include "ops/op.h"

namespace rt::graph {

inline constexpr int kNoSlot = -1;

// Puts a slot's value in a parameter, or in one item of a parameter that is a list.
struct Binding {
  static constexpr int kWhole = -1;
  int parameter, item, slot;
};

struct Step {
  const ops::Op* op = nullptr;  // Null if only the host can run it.
  // One for each parameter; the bindings overwrite some. A model's layers share theirs.
  std::shared_ptr<const std::vector<ops::Value>> literals;
  std::vector<Binding> bindings;  // In the order of the parameters and their items.
  std::vector<int> reads;         // Every slot that it needs, here or on the host.
  int destination = kNoSlot;      // What `out=` or an in-place form writes.
  bool in_place = false;
  // An operand, shaped like the result, that the kernel can write over if it has this format.
  int donated = kNoSlot;
  ops::MemoryFormat donated_format = ops::MemoryFormat::Contiguous;

  int result = kNoSlot;
  int fetches_end = 0;
  std::vector<int> releases;  // The slots that nothing reads after this step.
};

// The inputs take the first slots. As a plan is built, each step's result takes the next.
struct Plan {
  Device* device = nullptr;  // It holds every tensor that a native step reads.
  int input_count = 0;
  std::vector<Step> steps;
  std::vector<int> outputs;
  std::vector<int> used_inputs = {};
  // The inputs that native steps read, in order. A step's own end at its `fetches_end`.
  std::vector<int> fetches = {};
  int slot_count = 0;
};

// Whether a step is ours, given its device's answer. That includes the copies which eager code
// leaves to torch, since they take less time than a graph's call back into it.
inline bool is_native(const ops::Op& op, Support support) {
  const bool copies = op.family == OpFamily::Conversion || op.family == OpFamily::Indexing;
  return !support.reason || (copies && support.answer == Support::TorchIsFaster);
}

// Leaves to the host the steps that the device does not support. Then fills in the fields after
// `donated_format` and `outputs`, withdraws each donation that is needed later, and renumbers the
// results so that they reuse released slots. A slot that is read before it is written is an
// InvalidArgument.
void prepare(Plan& plan);

}  // namespace rt::graph
