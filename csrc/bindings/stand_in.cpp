#include "bindings/stand_in.h"

#include <nanobind/stl/string_view.h>

#include <cstdlib>

#include "bindings/torch_allocations.h"
#include "common/kernels.h"
#include "core/registry.h"

namespace rt::bindings {
namespace {

class Heap final : public MemorySource {
 public:
  void* acquire(size_t bytes) override { return std::aligned_alloc(64, bytes); }
  void release(void* data, size_t) override { std::free(data); }
  size_t capacity() const override { return host_device().allocator().stats().capacity; }
};

class StandIn final : public Device {
 public:
  StandIn() : Device("standin:0", MemoryKind::Discrete, std::make_unique<Heap>(), 0) {}

  Support supports(const OpInfo& op, Operands operands) const override {
    return driver ? driver->supports(op, operands) : Support{Support::No, "it has no kernels"};
  }
  const Kernels& kernels() const override { return driver ? host_device().kernels() : none_; }
  void* allocate_externally(const Dims& shape, const Dims& strides, DType dtype) override {
    return TorchAllocations::allocate(*this, shape, strides, dtype);
  }

  const Driver* driver = nullptr;

 private:
  const struct : Kernels {
  } none_{};
};

void use_stand_in(std::string_view kind) {
  static StandIn* const only = new StandIn;
  const auto drivers = registered_drivers();
  const auto found = std::ranges::find(drivers, kind, &Driver::kind);
  require(found != drivers.end() || kind.empty(), "no driver is of this kind");
  only->driver = kind.empty() ? nullptr : &*found;
  stand_in = only;
}

}  // namespace

void define_stand_in(nb::module_& module) {
  module.def("use_stand_in", use_stand_in);
  module.def("remove_stand_in", [] { stand_in = nullptr; });
}

}  // namespace rt::bindings
