// The sizes that kernels cut their work to.
#pragma once

#include <cstdint>
#include <string>

namespace rt::cpu {

// One core's share of each data cache. The defaults stand in where the system does not say.
struct Caches {
  int64_t l1_bytes = 32 << 10;
  int64_t l2_bytes = 512 << 10;
};

// This machine's. Tests may assign other sizes while no kernel runs.
Caches& caches();

// From a folder laid out like Linux's /sys/devices/system/cpu/cpu0.
Caches read_caches(const std::string& cpu);

}  // namespace rt::cpu
