// Where a call runs: on the one device besides the host that holds an operand, or else on the host.
#pragma once

#include "bindings/exchange.h"
#include "core/registry.h"
#include "ops/op.h"

namespace rt::bindings {

class Placement {
 public:
  // Of the tensors among these objects, whatever their class.
  static Placement among(std::span<PyObject* const> objects);

  // Notes where an operand is.
  void add(Device& device) {
    if (device.memory() == MemoryKind::Host || &device == first_) return;
    any_discrete_ |= device.memory() == MemoryKind::Discrete;
    if (!first_) {
      first_ = &device;
    } else if (!std::ranges::count(others_, &device)) {
      others_.push_back(&device);
    }
  }

  // Those other than the host, in order, each once.
  std::vector<Device*> devices() const;
  bool on_host() const { return !first_; }
  bool any_discrete() const { return any_discrete_; }
  Device& device() const { return first_ ? *first_ : host_device(); }

  // Asks the device whether it takes the call. If so, a mapped one is shown the host's operands.
  FallbackReason place(const ops::Op& op, ops::Call& call);

  // Counts the transfer of the host's operands, once the call has run.
  void record_transfers() const { device().record_transfer(Transfer::ToDevice, bytes_from_host_); }

 private:
  Device* first_ = nullptr;  // Apart from the others, so that a valid call allocates nothing.
  std::vector<Device*> others_;
  bool any_discrete_ = false;
  int64_t bytes_from_host_ = 0;
};

// Whether the arguments hold a tensor in mapped memory, or name a device other than the host.
bool involves_accelerator(PyObject* arguments);

}  // namespace rt::bindings
