#pragma once

#include <string>
#include <vector>

#include "core/device.h"

namespace rt::cpu {

// The host. The first call registers it.
Device& device();

// The instruction sets that this build has and this processor runs, lowest first.
std::vector<std::string> instruction_sets();

// The one in use: the highest, until another is selected.
std::string instruction_set();
void select_instruction_set(const std::string& name);

// One short sample each of the processor's limits, on all threads.
double measure_fma_rate();                // float32 operations per second
double measure_read_rate(int64_t bytes);  // bytes per second, from a buffer of that size

}  // namespace rt::cpu
