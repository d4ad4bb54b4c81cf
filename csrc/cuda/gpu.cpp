#include "cuda/gpu.h"

#include <map>

#include "core/registry.h"

namespace rt::cuda {
namespace {

std::string version_text(int version) { return message(version / 1000, '.', version % 1000 / 10); }

}  // namespace

Gpu::Gpu(int ordinal, const cudaDeviceProp& properties, GpuMemory* memory)
    : Device(message("cuda:", ordinal), MemoryKind::Discrete, std::unique_ptr<MemorySource>(memory),
             0, {dlpack::kCuda, ordinal}),
      ordinal(ordinal),
      multiprocessors(properties.multiProcessorCount),
      resident_threads(properties.multiProcessorCount * properties.maxThreadsPerMultiProcessor),
      block_shared_bytes(properties.sharedMemPerBlockOptin),
      kernels_(),
      source_(*memory) {}

void Gpu::copy_from_host(void* target, const void* source, size_t bytes) {
  uploader_.upload(OnGpu(ordinal), target, source, bytes);
}

void Gpu::copy_to_host(void* target, const void* source, size_t bytes) {
  const OnGpu gpu(ordinal);
  require_supported(!gpu.is_capturing(),
                    "the host cannot read a value while a CUDA graph is captured");
  const OutsideCaptures outside;
  RT_CUDA_CALL(cudaMemcpyAsync, target, source, bytes, cudaMemcpyDeviceToHost, gpu.stream());
  RT_CUDA_CALL(cudaStreamSynchronize, gpu.stream());
}

void Gpu::synchronize() {
  const OnGpu gpu(ordinal);
  RT_CUDA_CALL(cudaDeviceSynchronize);
}

void Gpu::empty_cache() {
  const std::lock_guard lock(allocator().mutex());
  source_.reclaim();
}

std::string architectures() { return RT_CUDA_ARCHITECTURES; }

Availability availability() {
  int driver = 0, count = 0;
  RT_CUDA_CALL(cudaDriverGetVersion, &driver);
  if (driver == 0) return {0, "no NVIDIA driver is installed"};
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {count, {}};
  if (status != cudaErrorInsufficientDriver) return {0, cudaGetErrorString(status)};
  return {0, message("the driver supports CUDA ", version_text(driver),
                     ", and remotetensor was built with ", version_text(CUDART_VERSION),
                     ": update the driver, or build with an older nvcc")};
}

Device& device(int ordinal) {
  struct Opened {
    std::mutex mutex;
    std::map<int, Device*> gpus;
  };
  static Opened* const opened = new Opened;
  const std::lock_guard lock(opened->mutex);
  Device*& gpu = opened->gpus[ordinal];
  if (!gpu) {
    const Availability found = availability();
    if (found.devices == 0) unsupported(found.reason);
    if (ordinal < 0 || ordinal >= found.devices) fail("there is no device cuda:", ordinal);
    cudaDeviceProp properties;
    RT_CUDA_CALL(cudaGetDeviceProperties, &properties, ordinal);
    gpu = &register_device(std::make_unique<Gpu>(
        ordinal, properties, new GpuMemory(ordinal, properties.totalGlobalMem)));
  }
  return *gpu;
}

}  // namespace rt::cuda
