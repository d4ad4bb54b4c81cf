#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/devices.h"
#include "bindings/dispatch.h"
#include "bindings/gpu.h"
#include "bindings/graph.h"
#include "bindings/interrupts.h"
#include "bindings/routes.h"
#include "bindings/shortcuts.h"
#include "cpu/device.h"

namespace rt::bindings {
namespace {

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
  define_interrupts(module);
  define_devices(module);
  define_npu(module);
  define_gpus(module);
  define_processor(module);
  define_routes(module);
  define_dispatch(module);
  define_graph_routes(module);
  define_graph(module);
}
