#include "bindings/devices.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/placement.h"
#include "bindings/stand_in.h"
#include "common/buffer_device.h"
#include "common/elementwise_rows.h"
#include "graph/overloads.h"
#include "ops/numbers.h"

namespace rt::bindings {
namespace {

CachingAllocator& allocator_of(std::string_view device) { return device_named(device).allocator(); }

// Never released: the caller may drop its own reference while tensors still live there.
std::span<std::byte> keep_memory(nb::handle exporter) {
  static auto& kept = *new std::vector<std::span<std::byte>>;
  Py_buffer view;
  if (PyObject_GetBuffer(exporter.ptr(), &view, PyBUF_WRITABLE) != 0) throw nb::python_error();
  const std::span memory(static_cast<std::byte*>(view.buf), view.len);
  const auto overlaps = [&](std::span<std::byte> other) {
    return memory.begin() < other.end() && other.begin() < memory.end();
  };
  if (std::ranges::any_of(kept, overlaps) || mapped_device_at(memory.data())) {
    PyBuffer_Release(&view);
    fail("the memory is already another device's");
  }
  return kept.emplace_back(memory);
}

void add_device(const std::string& name, nb::handle memory,
                const std::vector<std::string>& operations) {
  const std::string_view kind = kind_of(name);
  const std::string index = name.substr(std::min(kind.size() + 1, name.size()));
  const bool is_built_in =
      kind == host_device().name() || std::ranges::count(registered_drivers(), kind, &Driver::kind);
  if (kind.empty() || is_built_in || index != std::to_string(std::abs(std::atol(index.c_str())))) {
    fail("a device's name is its own kind and an index, such as 'toy:0', not '", name, "'");
  }
  if (registered_device(name)) fail("there is already a device named ", name);
  for (const std::string& operation : operations) {
    if (graph::overloads_named(operation).empty())
      fail("there is no operation named '", operation, "'");
  }
  register_device(
      make_buffer_device(name, keep_memory(memory), {operations.begin(), operations.end()}));
}

// `device` may be only a kind, and a driver's need not be present.
std::function<Support(const ops::Op&)> support_of(std::string_view name) {
  const auto ask = [](const Device* device) {
    return [device](const ops::Op& op) { return op.support_on(*device); };
  };
  if (const Device* device = registered_device(name)) return ask(device);
  if (stand_in && stand_in->name() == name) return ask(stand_in);
  for (const Driver& driver : registered_drivers()) {
    if (driver.kind != kind_of(name)) continue;
    return [&driver](const ops::Op& op) {
      return op.family == OpFamily::Metadata ? Support{} : driver.supports(op, {});
    };
  }
  for (const Device* device : registered_devices()) {
    if (kind_of(device->name()) == name) return ask(device);
  }
  fail("there is no device named ", name);
}

std::optional<std::string_view> supports(std::string_view device, std::string_view operation) {
  const auto support = support_of(device);
  FallbackReason reason = "no native kernel";
  for (const ops::Op* op : graph::overloads_named(operation)) {
    if (!(reason = support(*op).reason)) return std::nullopt;
  }
  return reason;
}

// A name that is not registered, such as "meta", has no accounts.
void record_transfer(std::string_view source, std::string_view target, int64_t bytes) {
  Device *const from = registered_device(source), *const to = registered_device(target);
  if (from && from == to) return from->record_transfer(Transfer::WithinDevice, bytes);
  if (from) from->record_transfer(Transfer::ToHost, bytes);
  if (to) to->record_transfer(Transfer::ToDevice, bytes);
}

nb::tuple step_with_number(bool is_discrete, std::string_view step, int index, double number,
                           nb::handle dtype) {
  const auto row = std::ranges::find(kElementwiseRows, step, &ElementwiseRow::name);
  const auto type = std::ranges::find(torch.dtypes, dtype.ptr());
  require(row != std::end(kElementwiseRows) && type != std::end(torch.dtypes),
          "expected an elementwise step, and a dtype that kernels take");
  const auto [op, used] =
      ops::step_with_number(is_discrete ? ops::Counterpart::Gpu : ops::Counterpart::Cpu, row->op,
                            index, number, DType(type - torch.dtypes));
  return nb::make_tuple(kElementwiseRows[int(op)].name, used.as<double>());
}

std::vector<std::string_view> names_of(std::span<Device* const> devices) {
  std::vector<std::string_view> names;
  for (const Device* device : devices) names.push_back(device->name());
  return names;
}

}  // namespace

Device* find_named(std::string_view name) {
  return stand_in && stand_in->name() == name ? stand_in : find_device(name);
}

Device& device_named(std::string_view name) {
  Device* const device = find_named(name);
  if (!device) fail("there is no device named ", name);
  return *device;
}

void define_devices(nb::module_& module) {
  module.def("add_device", add_device);
  module.def("supports", supports);
  module.def("step_with_number", step_with_number);
  module.def("record_transfer", record_transfer);
  module.def(
      "mapped_device_of",
      [](nb::handle tensor) -> std::optional<std::string_view> {
        const Device* device = mapped_device_of(tensor.ptr());
        return device ? std::optional<std::string_view>(device->name()) : std::nullopt;
      },
      nb::arg().none());
  module.def("devices_among", [](nb::handle objects) {
    // A copy, since `remote_device` is Python code, which could change a list.
    const nb::object items = checked(PySequence_Tuple(objects.ptr()));
    return names_of(Placement::among(items_of(items.ptr())).devices());
  });
  module.def("discrete_devices", [] {
    std::vector<std::string_view> names;
    for (const Device* device : registered_devices()) {
      if (device->memory() == MemoryKind::Discrete) names.push_back(device->name());
    }
    return names;
  });
  module.def("allocate", [](std::string_view device, int64_t bytes) {
    const DisableTorchFunction off;
    return to_python(Tensor::empty(device_named(device), {bytes}, DType::UInt8));
  });
  module.def("memory_stats", [](std::string_view device) {
    const MemoryStats stats = allocator_of(device).stats();
    return nb::make_tuple(stats.allocated, stats.reserved, stats.peak, stats.capacity);
  });
  module.def("reset_peak_memory",
             [](std::string_view device) { allocator_of(device).reset_peak(); });
  module.def("fail_allocation", [](std::string_view device, int64_t nth) {
    return allocator_of(device).fail_allocation(nth);
  });
  module.def("empty_cache", [](std::string_view device) { device_named(device).empty_cache(); });
  module.def("synchronize", [](std::string_view device) { device_named(device).synchronize(); });
}

}  // namespace rt::bindings
