// Turns work into simulated time. Each thread has a tally of its own, as it has its own profile.
#pragma once

#include "core/device.h"
#include "npu/work.h"

namespace rt::npu {

struct Usage {
  double seconds = 0;  // Less than the sum of the parts below, which overlap.
  double launch_seconds = 0, compute_seconds = 0, dma_seconds = 0;
  double to_device_seconds = 0, to_host_seconds = 0, host_seconds = 0;
  int64_t launches = 0, multiply_adds = 0, host_multiply_adds = 0;
  int64_t dma_bytes = 0, bytes_to_device = 0, bytes_to_host = 0;
  int64_t peak_memory = 0;  // Of both arenas together.
};

double dma_seconds_for(const Hardware& hardware, double bytes);
double host_seconds_for(const Hardware& hardware, int64_t bytes, int64_t multiply_adds);

// What the calling thread has used since it last asked.
Usage take_usage();

// Tasks between these share one launch.
void begin_launch();
void end_launch();

void record_task(const Work& work);

void record_transfer(Transfer transfer, int64_t bytes);

// A transfer to the device that takes only the DMA time which tasks leave idle. Finishing it waits
// for the rest. A thread has one at a time.
void start_prefetch(int64_t bytes);
void finish_prefetch(int64_t bytes);

// The host runs an operation while the device waits.
void record_fallback(int64_t bytes, int64_t multiply_adds);

}  // namespace rt::npu
