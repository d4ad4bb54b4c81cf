// The simulated NPUs' settings and clock.
#include <algorithm>

#include "bindings/devices.h"
#include "npu/clock.h"
#include "npu/device.h"

namespace rt::bindings {
namespace {

void configure(nb::handle preset, uint64_t capacity, bool half_matmuls) {
  const auto count = [&](const char* name) { return nb::cast<int64_t>(preset.attr(name)); };
  const auto real = [&](const char* name) { return nb::cast<double>(preset.attr(name)); };
  const npu::Hardware hardware{
      .tiles = count("tiles"),
      .macs_per_cycle = count("macs_per_cycle"),
      .int8_macs_per_cycle = count("int8_macs_per_cycle"),
      .array_rows = count("array_rows"),
      .array_columns = count("array_columns"),
      .array_efficiency = real("array_efficiency"),
      .vector_lanes = count("vector_lanes"),
      .function_cost = count("function_cost"),
      .norm_cost = count("norm_cost"),
      .softmax_cost = count("softmax_cost"),
      .on_chip_bytes = count("on_chip_bytes"),
      .clock_hz = real("clock_hz"),
      .dram_bytes_per_second = real("dram_bytes_per_second"),
      .dma_bytes_per_second = real("dma_bytes_per_second"),
      .dram_latency_seconds = real("dram_latency_seconds"),
      .launch_seconds = real("launch_seconds"),
      .host_macs_per_second = real("host_macs_per_second"),
  };
  npu::configure({hardware, capacity, half_matmuls});
}

// In the order of Python's Usage. None if nothing was used.
nb::object take_usage() {
  const npu::Usage used = npu::take_usage();
  if (used.seconds == 0 && used.bytes_to_device == 0) return nb::none();
  return nb::make_tuple(used.seconds, used.launch_seconds, used.compute_seconds, used.dma_seconds,
                        used.to_device_seconds, used.to_host_seconds, used.host_seconds,
                        used.launches, used.multiply_adds, used.host_multiply_adds, used.dma_bytes,
                        used.bytes_to_device, used.bytes_to_host, used.peak_memory);
}

// The clock's formulas, for the schedule of a compiled graph. They charge nothing.
void define_formulas(nb::module_& module) {
  module.def("npu_matmul_cost", [](int64_t batches, int64_t rows, int64_t cols, int64_t depth,
                                   int64_t left_bytes, int64_t right_bytes, bool integer) {
    const npu::Hardware& hardware = npu::settings().hardware;
    if (std::min({batches, rows, cols, depth}) <= 0) return nb::make_tuple(0.0, 0.0);
    const npu::Work work = npu::matmul_work(
        hardware, {batches, rows, cols, depth, left_bytes, right_bytes, 0, integer});
    return nb::make_tuple(work.cycles / hardware.clock_hz, work.dma_bytes);
  });
  module.def("npu_vector_seconds", [](double operations) {
    const npu::Hardware& hardware = npu::settings().hardware;
    return npu::vector_work(hardware, operations, 0).cycles / hardware.clock_hz;
  });
  module.def("npu_dma_seconds", [](double bytes) {
    return bytes > 0 ? npu::dma_seconds_for(npu::settings().hardware, bytes) : 0.0;
  });
  module.def("npu_host_seconds", [](int64_t bytes) {
    return npu::host_seconds_for(npu::settings().hardware, bytes, 0);
  });
}

}  // namespace

void define_npu(nb::module_& module) {
  npu::device(0);
  module.def("configure_npu", configure);
  module.def("take_npu_usage", take_usage);
  module.def("start_prefetch", npu::start_prefetch);
  module.def("finish_prefetch", npu::finish_prefetch);
  module.def("record_fallback", npu::record_fallback);
  define_formulas(module);
}

}  // namespace rt::bindings
