// The CUDA runtime, as lazy as its rules allow: a stream's work runs only when somebody waits for
// it. So a missing wait shows as stale data, or as a use after free.
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "emulation.h"

using namespace rt::emulation;
using Work = std::function<void()>;

struct CUgraph {
  cudaStreamCaptureMode mode;
  std::thread::id capturer = std::this_thread::get_id();
  bool is_spoilt = false;
  std::vector<Work> steps = {};
};

struct CUstream {
  int gpu;
  std::deque<Work> queue = {};
  int64_t done = 0;
  CUgraph* capture = nullptr;

  int64_t end() const { return done + queue.size(); }
  void run_until(int64_t position) {
    for (; done < position; ++done, queue.pop_front()) queue.front()();
  }
};

struct CUevent {
  CUstream* stream = nullptr;
  int64_t position = 0;
};

namespace {

struct Machine {
  int current = 0;
  std::deque<CUstream> streams{{0}, {1}};  // First, each GPU's default stream.
  std::list<CUevent> events;
  std::list<CUgraph> graphs;
  std::map<void*, size_t> pinned;
  std::map<void*, std::pair<int, size_t>> buffers;
  size_t used[kGpus] = {};
};
Machine& machine = *new Machine;
constexpr std::align_val_t kAlignment{256};

CUstream& resolve(cudaStream_t stream) {
  return stream ? *stream : machine.streams[machine.current];
}
cudaError_t health() { return fault.empty() ? cudaSuccess : cudaErrorLaunchFailure; }

cudaError_t enqueue(cudaStream_t handle, Work work) {
  CUstream& stream = resolve(handle);
  if (stream.gpu != machine.current) return cudaErrorInvalidResourceHandle;
  stream.capture ? stream.capture->steps.push_back(work) : stream.queue.push_back(work);
  return health();
}

cudaError_t spoil(CUgraph& graph) {
  graph.is_spoilt = true;
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t finish(CUstream& stream) {
  if (stream.capture) return spoil(*stream.capture);
  stream.run_until(stream.end());
  return health();
}

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// For the calls that cudaThreadExchangeStreamCaptureMode's manual names potentially unsafe.
cudaError_t refusal_during_captures() {
  for (CUstream& stream : machine.streams) {
    CUgraph* const graph = stream.capture;
    if (!graph || thread_mode == cudaStreamCaptureModeRelaxed) continue;
    const bool forbids = graph->capturer == std::this_thread::get_id()
                             ? graph->mode != cudaStreamCaptureModeRelaxed
                             : graph->mode == cudaStreamCaptureModeGlobal &&
                                   thread_mode == cudaStreamCaptureModeGlobal;
    if (forbids) return spoil(*graph);
  }
  return cudaSuccess;
}

// What freeing does first. It waits for the work that is queued, and not for a capture.
cudaError_t wait_implicitly() {
  if (const cudaError_t status = refusal_during_captures()) return status;
  bool was_idle = true;
  for (CUstream& stream : machine.streams) {
    was_idle &= stream.queue.empty();
    stream.run_until(stream.end());
  }
  device_waits += !was_idle;
  return health();
}

template <class T>
cudaError_t answer(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

}  // namespace

cudaError_t rt::emulation::launch(const cudaLaunchConfig_t& configuration, Work thread) {
  const dim3 grid = configuration.gridDim, threads = configuration.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || threads.y != 1 ||
      threads.x == 0 || threads.x > 1024 || threads.x % 32 != 0) {
    return cudaErrorInvalidConfiguration;
  }
  if (!has_kernel_image) return cudaErrorNoKernelImageForDevice;
  ++launches;
  return enqueue(configuration.stream, [=] {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; ++x) {
        blockIdx = {x, y};
        run_block(threads.x, thread);
      }
    }
  });
}

const char* cudaGetErrorString(cudaError_t status) {
  static std::string text;
  text = status == cudaErrorLaunchFailure ? fault : "error " + std::to_string(status);
  return text.c_str();
}

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, driver_version); }
cudaError_t cudaGetDeviceCount(int* count) {
  return driver_version < CUDART_VERSION ? cudaErrorInsufficientDriver : answer(count, kGpus);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  return answer(properties,
                {kMemoryBytes, kMultiprocessors, kThreadsPerMultiprocessor, kBlockSharedBytes});
}
cudaError_t cudaGetDevice(int* ordinal) { return answer(ordinal, machine.current); }
cudaError_t cudaSetDevice(int ordinal) {
  return ordinal < kGpus ? answer(&machine.current, ordinal) : cudaErrorInvalidValue;
}
cudaError_t cudaDeviceSynchronize() {
  ++device_waits;
  for (CUstream& stream : machine.streams) {
    if (stream.gpu != machine.current) continue;
    if (const cudaError_t status = finish(stream)) return status;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  machine.streams.push_back({machine.current});
  return answer(stream, &machine.streams.back());
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t status = refusal_during_captures()) return status;
  return finish(resolve(stream));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, &machine.events.emplace_back());
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return answer(event, {&resolve(stream), resolve(stream).end()});
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (const cudaError_t status = refusal_during_captures()) return status;
  if (event->stream) event->stream->run_until(event->position);
  return health();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, resolve(stream).capture ? cudaStreamCaptureStatusActive
                                                : cudaStreamCaptureStatusNone);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return answer(mode, std::exchange(thread_mode, *mode));
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  machine.graphs.push_back({mode});
  return answer(&stream->capture, &machine.graphs.back());
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = std::exchange(stream->capture, nullptr);
  return (*graph)->is_spoilt ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  return answer(executable, graph);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return enqueue(stream, [=] {
    for (const Work& step : graph->steps) step();
  });
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  if (const cudaError_t status = refusal_during_captures()) return status;
  *data = operator new(bytes, kAlignment);
  pinned_bytes += machine.pinned[*data] = bytes;
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* data) {
  if (const cudaError_t status = wait_implicitly()) return status;
  pinned_bytes -= machine.pinned.extract(data).mapped();
  operator delete(data, kAlignment);
  return cudaSuccess;
}

// There are no memory pools, as on a virtual GPU.
cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (const cudaError_t status = refusal_during_captures()) return status;
  if (machine.used[machine.current] + bytes > kMemoryBytes) return cudaErrorMemoryAllocation;
  machine.used[machine.current] += bytes;
  *data = operator new(bytes, kAlignment);
  std::memset(*data, 0xff, std::min<size_t>(bytes, 1 << 20));  // NaN, if it is read unwritten.
  machine.buffers[*data] = {machine.current, bytes};
  return cudaSuccess;
}
cudaError_t cudaFree(void* data) {
  if (const cudaError_t status = wait_implicitly()) return status;
  const auto [gpu, bytes] = machine.buffers.extract(data).mapped();
  machine.used[gpu] -= bytes;
  operator delete(data, kAlignment);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(target, source, bytes); });
}
