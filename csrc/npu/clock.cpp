#include "npu/clock.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "npu/arena.h"

namespace rt::npu {
namespace {

thread_local Usage usage;
thread_local int launch_depth = 0;
thread_local bool launch_paid = false;
thread_local double prefetch_seconds_left = 0;

// A descriptor fills half of one tile's memory, while the tile computes on the other half.
double descriptors_for(const Hardware& hardware, double bytes) {
  return std::max(std::ceil(2 * bytes / hardware.on_chip_bytes), 1.0);
}

void note_memory() { usage.peak_memory = std::max(usage.peak_memory, Arena::bytes_in_use()); }

void spend(double& part, double seconds) {
  part += seconds;
  usage.seconds += seconds;
  note_memory();
}

}  // namespace

double dma_seconds_for(const Hardware& hardware, double bytes) {
  return descriptors_for(hardware, bytes) * hardware.dram_latency_seconds +
         bytes / std::min(hardware.dram_bytes_per_second, hardware.dma_bytes_per_second);
}

Usage take_usage() { return std::exchange(usage, {}); }

void begin_launch() { ++launch_depth; }

void end_launch() { launch_paid &= --launch_depth > 0; }

void record_task(const Work& work) {
  const Hardware& hardware = settings().hardware;
  if (!std::exchange(launch_paid, launch_depth > 0)) {
    ++usage.launches;
    spend(usage.launch_seconds, hardware.launch_seconds);
    prefetch_seconds_left -= std::min(prefetch_seconds_left, hardware.launch_seconds);
  }
  const double compute = work.cycles / hardware.clock_hz;
  const double dma = dma_seconds_for(hardware, work.dma_bytes);
  // The two run side by side, except while the pipeline fills.
  const double seconds =
      std::max(compute, dma) + std::min(compute, dma) / descriptors_for(hardware, work.dma_bytes);
  const double prefetching = std::min(prefetch_seconds_left, seconds - dma);
  prefetch_seconds_left -= prefetching;
  usage.seconds += seconds;
  usage.compute_seconds += compute;
  usage.dma_seconds += dma + prefetching;
  usage.dma_bytes += std::llround(work.dma_bytes);
  usage.multiply_adds += work.multiply_adds;
  note_memory();
}

void record_transfer(Transfer transfer, int64_t bytes) {
  if (bytes <= 0) return;
  if (transfer == Transfer::WithinDevice) return record_task({.dma_bytes = 2.0 * bytes});
  const bool inward = transfer == Transfer::ToDevice;
  (inward ? usage.bytes_to_device : usage.bytes_to_host) += bytes;
  spend(inward ? usage.to_device_seconds : usage.to_host_seconds,
        dma_seconds_for(settings().hardware, bytes));
}

void start_prefetch(int64_t bytes) {
  prefetch_seconds_left = dma_seconds_for(settings().hardware, bytes);
}

void finish_prefetch(int64_t bytes) {
  usage.bytes_to_device += bytes;
  spend(usage.to_device_seconds, std::exchange(prefetch_seconds_left, 0));
}

double host_seconds_for(const Hardware& hardware, int64_t bytes, int64_t multiply_adds) {
  return hardware.launch_seconds + std::max(bytes / hardware.dram_bytes_per_second,
                                            multiply_adds / hardware.host_macs_per_second);
}

void record_fallback(int64_t bytes, int64_t multiply_adds) {
  usage.host_multiply_adds += multiply_adds;
  spend(usage.host_seconds, host_seconds_for(settings().hardware, bytes, multiply_adds));
}

}  // namespace rt::npu
