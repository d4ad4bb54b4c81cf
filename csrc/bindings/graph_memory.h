// A graph's memory on a discrete device. It is all torch's, whose allocator makes a block that is
// freed safe to use again in the order of a stream, and gives a capture fixed addresses.
#pragma once

#include "bindings/torch_allocations.h"
#include "graph/executor.h"

namespace rt::bindings {

// For one run, which keeps the GIL. It must outlive the slots.
class StepMemory {
 public:
  // Between these, a native step allocates. Its result's slot then holds the tensor of torch's
  // that the result lies in, and the step's other tensors are freed.
  void begin_step();
  void end_step(graph::Slot& result);

  // Python is about to see the slot's memory, and may keep it.
  static void expose(const graph::Slot& slot);

 private:
  struct Release;

  // Small tensors that are dead, for later steps: asking torch takes about as long as a launch.
  std::vector<TorchAllocations::Allocation> spares_;
  std::optional<TorchAllocations> scope_;
};

// For graph::Reserve. Any thread may free it, without the GIL.
std::shared_ptr<std::byte> allocate_in_torch(Device& device, int64_t bytes);

}  // namespace rt::bindings
