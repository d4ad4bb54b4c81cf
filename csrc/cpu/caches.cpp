#include "cpu/caches.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <memory>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace rt::cpu {
namespace {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

File open_file(const std::string& path) { return {std::fopen(path.c_str(), "r"), std::fclose}; }

// The number that a file starts with, or 0.
int64_t read_number(const std::string& path) {
  long number = 0;
  const File file = open_file(path);
  return file && std::fscanf(file.get(), "%ld", &number) == 1 ? number : 0;
}

// The processors in a mask such as "00000000,0000000f", and at least one.
int count_processors(const std::string& path) {
  int count = 0;
  const File file = open_file(path);
  for (unsigned word; file && std::fscanf(file.get(), "%x,", &word) == 1;) {
    count += std::popcount(word);
  }
  return std::max(count, 1);
}

// Virtual machines report all sorts of sizes, and beyond these bounds no blocking gains.
Caches within_reason(Caches found) {
  return {std::clamp<int64_t>(found.l1_bytes, 16 << 10, 128 << 10),
          std::clamp<int64_t>(found.l2_bytes, 128 << 10, 4 << 20)};
}

Caches detect() {
#ifdef __APPLE__
  const auto read = [](const char* name) {
    int64_t value = 0;
    size_t size = sizeof(value);
    sysctlbyname(name, &value, &size, nullptr, 0);
    return value;
  };
  const int64_t cores = read("hw.perflevel0.cpusperl2");
  if (cores == 0) return {};
  return within_reason(
      {read("hw.perflevel0.l1dcachesize"), read("hw.perflevel0.l2cachesize") / cores});
#else
  // Not sysconf, which knows nothing of Arm's caches, nor of cores that share one.
  return read_caches("/sys/devices/system/cpu/cpu0");
#endif
}

}  // namespace

Caches read_caches(const std::string& cpu) {
  // Torch runs one thread on a core, so its sibling threads take no share.
  const int siblings = count_processors(cpu + "/topology/thread_siblings");
  Caches found;
  // Downwards, so that a level's data cache, which is listed first, has the last word.
  for (int index = 3; index >= 0; --index) {
    const std::string cache = cpu + "/cache/index" + std::to_string(index);
    const int cores = std::max(count_processors(cache + "/shared_cpu_map") / siblings, 1);
    const int64_t level = read_number(cache + "/level");
    const int64_t bytes = read_number(cache + "/size") * 1024 / cores;
    if (bytes > 0 && level == 1) found.l1_bytes = bytes;
    if (bytes > 0 && level == 2) found.l2_bytes = bytes;
  }
  return within_reason(found);
}

Caches& caches() {
  static Caches detected = detect();
  return detected;
}

}  // namespace rt::cpu
