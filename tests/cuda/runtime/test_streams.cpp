// The tests that call the CUDA runtime themselves, and so are compiled for each of the two.
#include <cstring>
#include <future>

#include "cpu_reference.h"
#include "cuda/gpu.h"
#include "cuda/pinned.h"

namespace rt::testing {
namespace {

// Makes a new stream the current one. Meanwhile new tensors come from an arena, as they would come
// from torch.
class SideStream {
 public:
  SideStream() {
    arena_ = Tensor::empty(cuda::device(0), {1 << 20}, UInt8);
    cuda::device(0).synchronize();
    RT_CUDA_CALL(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking);
    cuda::host.current_stream = [](int) -> void* { return stream; };
    cuda::host.allocate = [](int, const Dims& shape, const Dims& strides, DType dtype) -> void* {
      const int64_t bytes = round_up(span_of(shape, strides) * size_of(dtype), 256);
      std::byte* lent = arena_.bytes();
      arena_ = arena_.narrow(0, bytes, arena_.numel() - bytes);
      return lent;
    };
  }
  ~SideStream() {
    cuda::host = {};
    arena_ = {};
  }

  static inline cudaStream_t stream;

 private:
  static inline Tensor arena_;
};

Tensor several_steps(const Tensor& x) {
  const Tensor normalized = ops::compute("layer_norm", {x, Dims{x.size(1)}});
  return ops::compute("amax", {ops::compute("softmax", {normalized, Scalar(1)})});
}

TEST(a_captured_graph_replays_on_new_values) {
  const Tensor x = to_gpu(sixteenths({64, 512}, Float32));
  const SideStream side;
  RT_CUDA_CALL(cudaStreamBeginCapture, side.stream, cudaStreamCaptureModeGlobal);
  const Tensor out = several_steps(x);
  // What would spoil the capture is refused or put off.
  CHECK_THROWS(Unsupported, "captured", ops::invoke("equal", {x, x}));
  CHECK_THROWS(Unsupported, "captured", to_gpu(sixteenths({4}, Float32)));
  CHECK_THROWS(Unsupported, "captured", Buffer(x.device().allocator(), 64));
  x.device().empty_cache();
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  RT_CUDA_CALL(cudaStreamEndCapture, side.stream, &graph);
  RT_CUDA_CALL(cudaGraphInstantiate, &executable, graph, 0);

  for (int replay = 0; replay < 2; ++replay) {
    const HeapTensor values = sixteenths(x.shape(), Float32);
    x.device().copy_from_host(x.bytes(), values.bytes(), values.distinct_bytes());
    RT_CUDA_CALL(cudaGraphLaunch, executable, side.stream);
    expect_same("a replay", several_steps(values), out, 0);
  }
}

TEST(memory_comes_and_goes_on_any_thread_while_another_stream_is_captured) {
  const HeapTensor values = sixteenths({5000}, Float32);
  const auto use_memory = [&] {
    Tensor::empty(cuda::device(0), {int64_t{cuda::GpuMemory::kMostWaitingBytes} + 1}, UInt8);
    cuda::pinned_buffer(0, 5000);
    expect_same("a round trip", values, to_gpu(values), kExact);
    cuda::device(0).empty_cache();
  };
  cuda::device(0);
  cudaStream_t captured;
  RT_CUDA_CALL(cudaStreamCreateWithFlags, &captured, cudaStreamNonBlocking);
  for (const auto mode : {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeThreadLocal}) {
    RT_CUDA_CALL(cudaStreamBeginCapture, captured, mode);
    use_memory();
    std::async(std::launch::async, use_memory).get();
    cudaGraph_t graph;
    RT_CUDA_CALL(cudaStreamEndCapture, captured, &graph);
  }
}

TEST(a_buffer_outlives_its_use_on_another_stream) {
  const HeapTensor values = sixteenths({5000}, Float32);
  Tensor x = to_gpu(values);
  const Tensor out = Tensor::empty(x.device(), x.shape(), Float32);
  {
    const SideStream side;
    launch(CopyTask{out, x});
  }
  x = {};
  out.device().empty_cache();
  const Tensor successor = to_gpu(sixteenths({5000}, Float32));
  expect_same("the copy", values, out, kExact);
}

TEST(an_upload_is_done_with_its_source_when_it_returns) {
  const int64_t bytes = 3 * cuda::Uploader::kSlotBytes + 5;
  const HeapTensor source({bytes}, UInt8);
  for (int64_t i = 0; i < bytes; i += 4093) source.bytes()[i] = std::byte(random_below(255));
  const std::vector<std::byte> wanted(source.bytes(), source.bytes() + bytes);
  const Tensor moved = to_gpu(source);
  std::memset(source.bytes(), 0, bytes);
  CHECK(std::memcmp(to_host(moved).bytes(), wanted.data(), bytes) == 0);
}

TEST(each_gpu_works_on_its_own_and_the_current_one_stays) {
  const HeapTensor x = sixteenths({6, 40}, Float32);
  const int count = cuda::availability().devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const Tensor out = several_steps(to_gpu(x, 0, ordinal));
    CHECK(out.device().name() == message("cuda:", ordinal));
    expect_same(out.device().name(), several_steps(x), out, 0);
    int current = -1;
    RT_CUDA_CALL(cudaGetDevice, &current);
    CHECK(current == 0);
  }
  CHECK_THROWS(InvalidArgument, "there is no device", cuda::device(count));
}

TEST(the_device_works_after_running_out_of_memory) {
  Device& gpu = cuda::device(0);
  const Tensor held = Tensor::empty(gpu, {64 << 20}, UInt8);
  const int64_t capacity = gpu.allocator().stats().capacity;
  CHECK_THROWS(OutOfMemory, "out of memory on cuda:0",
               Tensor::empty(gpu, {capacity - 4096}, UInt8));
  expect_same("neg", {sixteenths({9}, Float32)}, kExact);
}

}  // namespace
}  // namespace rt::testing
