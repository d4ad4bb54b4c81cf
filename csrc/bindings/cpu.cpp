// The host: its processor, its heap, its files, and what only it computes.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/devices.h"
#include "bindings/exchange.h"
#include "cpu/device.h"
#include "cpu/file.h"
#include "cpu/host_memory.h"
#include "cpu/nucleus.h"
#include "cpu/precision.h"
#include "cpu/scratch.h"

namespace rt::bindings {
namespace {

// For each row, or nothing.
std::optional<std::vector<float>> least_in_nuclei(nb::handle probabilities, double dropped,
                                                  size_t fewest) {
  Tensor rows;
  if (borrow_tensor(probabilities.ptr(), rows) || &rows.device() != &cpu::device() ||
      rows.dtype() != DType::Float32 || rows.rank() != 2 || !rows.is_contiguous()) {
    return {};
  }
  std::vector<float> result;
  const size_t length = rows.size(1);
  for (int64_t row = 0; row < rows.size(0); ++row) {
    const std::span values(rows.data<float>() + row * length, length);
    const std::optional<float> least = cpu::least_in_nucleus(values, dropped, fewest);
    if (!least) return {};
    result.push_back(*least);
  }
  return result;
}

}  // namespace

void define_cpu(nb::module_& module) {
  cpu::device();
  module.def("instruction_set", cpu::instruction_set);
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("select_instruction_set", cpu::select_instruction_set);
  module.def("measure_fma_rate", cpu::measure_fma_rate);
  module.def("measure_read_rate", cpu::measure_read_rate);
  module.def("fail_scratch", cpu::fail_scratch);
  struct Precision : std::optional<cpu::WideInputs> {};
  nb::class_<Precision>(module, "WideInputs")
      .def(nb::init<>())
      .def("__enter__", [](Precision& self) { self.emplace(); })
      .def("__exit__", [](Precision& self, nb::args) { self.reset(); });
  module.def("least_in_nuclei", least_in_nuclei);
  module.def("trim_heap", cpu::trim_heap);
  module.def("read_file", [](int descriptor, int64_t offset, nb::handle target) {
    Tensor bytes;
    if (const FallbackReason reason = borrow_tensor(target.ptr(), bytes)) fail(reason);
    require(bytes.is_contiguous(), "the target is not contiguous");
    const nb::gil_scoped_release released;
    return cpu::read_file(descriptor, offset, {bytes.bytes(), size_t(bytes.distinct_bytes())});
  });
  module.def("map_file", cpu::map_file);
  module.def("unmap_file", cpu::unmap_file);
  module.def("punch_hole", cpu::punch_hole, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace rt::bindings
