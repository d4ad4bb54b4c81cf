#include "cpu/device.h"

#include <pthread.h>

#include <chrono>
#include <cstring>

#include "core/parallel.h"
#include "cpu/host_memory.h"
#include "cpu/level_kernels.h"
#include "cpu/processor.h"

namespace rt::cpu {
namespace {

constexpr size_t kCacheLimit = 256 << 20;

struct Level {
  std::string name;
  const LevelKernels* kernels;
};

std::vector<Level> usable_levels() {
#if defined(__aarch64__)
  return {{"neon", &neon::kernels()}};
#else
  std::vector<Level> levels{{"baseline", &baseline::kernels()}};
#if defined(__x86_64__)
  if (processor().avx2) levels.push_back({"avx2", &avx2::kernels()});
  if (processor().avx512) levels.push_back({"avx512", &avx512::kernels()});
#endif
  return levels;
#endif
}

class HostDevice final : public Device {
 public:
  HostDevice() : Device("cpu", std::make_unique<HostMemory>(), kCacheLimit) {
    const auto unlock = [] { device().allocator().mutex().unlock(); };
    pthread_atfork([] { device().allocator().mutex().lock(); }, unlock, unlock);
  }

  const LevelKernels& kernels() const override { return *level.load()->kernels; }
  void copy_from_host(void* target, const void* source, size_t bytes) override {
    std::memcpy(target, source, bytes);
  }
  void copy_to_host(void* target, const void* source, size_t bytes) override {
    std::memcpy(target, source, bytes);
  }
  void synchronize() override {}  // Its kernels finish before they return.

  const std::vector<Level> levels = usable_levels();
  std::atomic<const Level*> level = &levels.back();
};

HostDevice& host() {
  static HostDevice* const instance = new HostDevice;
  return *instance;
}

template <class Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Device& device() { return host(); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Level& level : host().levels) names.push_back(level.name);
  return names;
}

std::string instruction_set() { return host().level.load()->name; }

void select_instruction_set(const std::string& name) {
  std::string choices;
  for (const Level& level : host().levels) {
    if (level.name == name) return host().level.store(&level);
    choices += (choices.empty() ? "" : ", ") + level.name;
  }
  fail("this processor has no instruction set '", name, "': choose from ", choices);
}

double measure_fma_rate() {
  constexpr int64_t kOperations = 1'500'000'000;
  const int workers = worker_count(kOperations, 1);
  const auto burn = [](int) { host().kernels().burn(kOperations); };
  return kOperations * workers / seconds_for([&] { run_workers(workers, burn); });
}

double measure_read_rate(int64_t bytes) {
  require(bytes >= 4, "the buffer must hold at least one float");
  const Tensor data = Tensor::empty(host(), {bytes / 4}, DType::Float32);
  const Tensor total = Tensor::empty(host(), {1}, DType::Float32);
  const auto read = [&] { launch(ReduceTask{ReduceOp::Sum, DType::Float32, total, data}); };
  launch(CopyTask{data, 1.0});
  read();
  return bytes / seconds_for(read);
}

}  // namespace rt::cpu
