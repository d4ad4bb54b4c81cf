// Which device runs a call whose tensors are not all the host's.
#pragma once

#include "bindings/exchange.h"
#include "ops/op.h"

namespace rt::bindings {

class Placement {
 public:
  // Chooses the one device besides the host that holds an operand, and shows it the host's.
  Refusal place(ops::Call& call);

  // Counts the transfer of the host's operands, once the call has run.
  void record_transfers() const;

  Device& device() const { return *device_; }

 private:
  Device* device_ = nullptr;
  int64_t bytes_from_host_ = 0;
};

// Whether the arguments hold a tensor on an NPU, or the name of an NPU or a GPU.
bool involves_accelerator(PyObject* arguments);

}  // namespace rt::bindings
