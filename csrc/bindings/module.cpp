#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/dispatch.h"
#include "bindings/exchange.h"
#include "bindings/routes.h"
#include "bindings/shortcuts.h"
#include "cpu/device.h"
#include "cpu/host_memory.h"

namespace rt::bindings {
namespace {

Device& device_named(const std::string& name) {
  if (name != cpu::device().name()) fail("there is no device named ", name);
  return cpu::device();
}

void define_memory(nb::module_& module) {
  module.def("devices", [] { return std::vector{cpu::device().name()}; });
  module.def("allocate", [](const std::string& device, int64_t bytes) {
    const DispatchOff off;
    return to_python(Tensor::empty(device_named(device), {bytes}, DType::UInt8));
  });
  module.def("memory_stats", [](const std::string& device) {
    const MemoryStats stats = device_named(device).allocator().stats();
    return nb::make_tuple(stats.allocated, stats.reserved, stats.peak, stats.capacity);
  });
  module.def("reset_peak_memory",
             [](const std::string& device) { device_named(device).allocator().reset_peak(); });
  module.def("empty_cache",
             [](const std::string& device) { device_named(device).allocator().empty_cache(); });
  module.def("synchronize", [](const std::string& device) { device_named(device).synchronize(); });
  module.def("trim_heap", cpu::trim_heap);
}

void define_processor(nb::module_& module) {
  module.def("instruction_set", cpu::instruction_set);
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("select_instruction_set", cpu::select_instruction_set);
  module.def("measure_fma_rate", cpu::measure_fma_rate);
  module.def("measure_read_rate", cpu::measure_read_rate);
}

}  // namespace
}  // namespace rt::bindings

NB_MODULE(_native, module) {
  using namespace rt::bindings;
  nb::set_leak_warnings(false);  // The route table keeps its objects to the end, by design.
  nb::register_exception_translator([](const std::exception_ptr& exception, void*) {
    try {
      std::rethrow_exception(exception);
    } catch (const rt::Error&) {
      raise_current_exception();
    } catch (const rt::OutOfMemory&) {
      raise_current_exception();
    }
  });
  module.def("connect_to_torch", connect_to_torch);
  module.def("install_shortcuts", install_shortcuts);
  define_memory(module);
  define_processor(module);
  define_routes(module);
  define_dispatch(module);
}
