#include "cpu/device.h"

#include <chrono>

#include "core/parallel.h"
#include "core/registry.h"
#include "cpu/caches.h"
#include "cpu/host_memory.h"
#include "cpu/isa_kernels.h"
#include "cpu/processor.h"

namespace rt::cpu {
namespace {

constexpr size_t kCacheLimit = 256 << 20;

struct Isa {
  std::string name;
  const IsaKernels* kernels;
};

std::vector<Isa> usable_isas() {
#if defined(__aarch64__)
  return {{"neon", &neon::kernels()}};
#else
  std::vector<Isa> isas{{"baseline", &baseline::kernels()}};
#if defined(__x86_64__)
  if (processor().avx2) isas.push_back({"avx2", &avx2::kernels()});
  if (processor().avx512) isas.push_back({"avx512", &avx512::kernels()});
#endif
  return isas;
#endif
}

class HostDevice final : public Device {
 public:
  HostDevice() : Device("cpu", MemoryKind::Host, std::make_unique<HostMemory>(), kCacheLimit) {}

  Support supports(const OpInfo&, Operands) const override { return {}; }
  const IsaKernels& kernels() const override { return *isa.load()->kernels; }
  int64_t prefetch_bytes() const override { return caches().l2_bytes; }

  const std::vector<Isa> isas = usable_isas();
  std::atomic<const Isa*> isa = &isas.back();
};

HostDevice& host() {
  static auto& instance = static_cast<HostDevice&>(register_device(std::make_unique<HostDevice>()));
  return instance;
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
  for (const Isa& isa : host().isas) names.push_back(isa.name);
  return names;
}

std::string instruction_set() { return host().isa.load()->name; }

void select_instruction_set(const std::string& name) {
  std::string choices;
  for (const Isa& isa : host().isas) {
    if (isa.name == name) return host().isa.store(&isa);
    choices += (choices.empty() ? "" : ", ") + isa.name;
  }
  unsupported("this processor has no instruction set '", name, "': choose from ", choices);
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
