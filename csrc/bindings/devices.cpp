#include "bindings/devices.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/exchange.h"
#include "bindings/gpu.h"
#include "cpu/device.h"
#include "cpu/file.h"
#include "cpu/host_memory.h"
#include "cpu/scratch.h"
#include "npu/device.h"

namespace rt::bindings {
namespace {

// The devices that every machine has.
std::vector<std::string> built_in_devices() {
  std::vector names{cpu::device().name()};
  for (int index = 0; index < npu::kDeviceCount; ++index)
    names.push_back(npu::device(index).name());
  return names;
}

CachingAllocator& allocator_of(const std::string& device) {
  return device_named(device).allocator();
}

}  // namespace

Device& device_named(const std::string& name) {
  if (name == cpu::device().name()) return cpu::device();
  for (int index = 0; index < npu::kDeviceCount; ++index) {
    if (name == npu::device(index).name()) return npu::device(index);
  }
  if (name.starts_with("cuda:")) {
    if (Device* gpu = gpu_numbered(std::stoi(name.substr(name.find(':') + 1)))) return *gpu;
  }
  fail("there is no device named ", name);
}

void define_devices(nb::module_& module) {
  module.def("built_in_devices", built_in_devices);
  module.def("allocate", [](const std::string& device, int64_t bytes) {
    const DispatchOff off;
    return to_python(Tensor::empty(device_named(device), {bytes}, DType::UInt8));
  });
  module.def("memory_stats", [](const std::string& device) {
    const MemoryStats stats = allocator_of(device).stats();
    return nb::make_tuple(stats.allocated, stats.reserved, stats.peak, stats.capacity);
  });
  module.def("reset_peak_memory",
             [](const std::string& device) { allocator_of(device).reset_peak(); });
  module.def("fail_allocation", [](const std::string& device, int64_t nth) {
    return allocator_of(device).fail_allocation(nth);
  });
  module.def("fail_scratch", cpu::fail_scratch);
  module.def("empty_cache", [](const std::string& device) { device_named(device).empty_cache(); });
  module.def("synchronize", [](const std::string& device) { device_named(device).synchronize(); });
  module.def("read_file", [](int descriptor, int64_t offset, nb::handle target) {
    Tensor bytes;
    if (const Refusal refusal = borrow_tensor(target.ptr(), bytes)) fail(refusal);
    require(bytes.is_contiguous(), "the target is not contiguous");
    const nb::gil_scoped_release released;
    return cpu::read_file(descriptor, offset, {bytes.bytes(), size_t(bytes.distinct_bytes())});
  });
  module.def("map_file", cpu::map_file);
  module.def("unmap_file", cpu::unmap_file);
  module.def("punch_hole", cpu::punch_hole, nb::call_guard<nb::gil_scoped_release>());
  module.def("trim_heap", cpu::trim_heap);
}

}  // namespace rt::bindings
