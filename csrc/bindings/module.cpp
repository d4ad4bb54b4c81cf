#include "bindings/devices.h"
#include "bindings/dispatch.h"
#include "bindings/exposure.h"
#include "bindings/generators.h"
#include "bindings/graph.h"
#include "bindings/growing.h"
#include "bindings/guards.h"
#include "bindings/observer.h"
#include "bindings/quantized.h"
#include "bindings/routes.h"
#include "bindings/shortcuts.h"
#include "bindings/signals.h"
#include "bindings/stand_in.h"
#include "bindings/streams.h"
#include "bindings/torch_allocations.h"
#include "bindings/weights.h"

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
  module.def("install_weight_shortcuts", install_weight_shortcuts);
  find_main_thread();
  define_cpu(module);
  define_npu(module);
  define_cuda(module);
  define_devices(module);
  define_streams(module);
  define_torch_allocations(module);
  define_generators(module);
  define_routes(module);
  define_dispatch(module);
  Observation::define(module);
  define_weights(module);
  define_graph_routes(module);
  define_graph(module);
  define_graph_keys(module);
  define_stand_in(module);
  define_growing(module);
  define_guards(module);
  define_exposure(module);
  define_quantized(module);
}
