// Faults and shortages that only an emulated machine can be given, and that it notices them.
#include <utility>
#include "common/fused_tasks.h"
#include "cuda/kernels/launch.cuh"

#include "cpu_reference.h"
#include "cuda/pinned.h"
#include "emulation.h"

namespace rt::testing {
namespace {

using emulation::kMemoryBytes;

template <class T>
class Setting {
 public:
  Setting(T& variable, T value) : variable_(variable), before_(std::exchange(variable, value)) {}
  ~Setting() { variable_ = before_; }

 private:
  T& variable_;
  const T before_;
};

void run_kernel(void (*kernel)(float*), float* data = nullptr) {
  const Setting healthy(emulation::fault, {});
  cuda::launch_kernel(static_cast<cuda::Gpu&>(cuda::device(0)), kernel, dim3(2), 64, data);
  cuda::device(0).synchronize();
}

TEST(the_emulation_reports_divergent_barriers_and_shuffles) {
  CHECK_THROWS(std::runtime_error, "reached a barrier", run_kernel([](float*) {
                 if (threadIdx.x < 32) __syncthreads();
               }));
  CHECK_THROWS(std::runtime_error, "reached a shuffle", run_kernel([](float*) {
                 if (threadIdx.x != 5) __shfl_xor_sync(0xffffffff, 1, 1);
               }));
}

template <bool Waits>
void read_other_warp(float* seen) {
  __shared__ float posted[2][64];
  posted[blockIdx.x][threadIdx.x] = 1;
  if (Waits) __syncthreads();
  *seen += posted[blockIdx.x][threadIdx.x ^ 32];
}

TEST(the_emulation_shows_a_missing_barrier) {
  float with = 0, without = 0;
  run_kernel(read_other_warp<true>, &with);
  run_kernel(read_other_warp<false>, &without);
  CHECK(with == 128 && without == 64);
}

TEST(an_old_or_missing_driver_is_explained) {
  const Setting old(emulation::driver_version, 12040);
  CHECK(cuda::availability().devices == 0);
  CHECK_THROWS(Unsupported, "supports CUDA 12.4, and remotetensor was built with 13.0",
               cuda::device(7));
  emulation::driver_version = 0;
  CHECK_THROWS(Unsupported, "no NVIDIA driver", cuda::device(7));
}

TEST(a_gpu_that_the_build_has_no_code_for_leaves_the_call_to_torch) {
  const Setting missing(emulation::has_kernel_image, false);
  CHECK_THROWS(Unsupported, "cannot run kernels built for",
               ops::compute("exp", {to_gpu(sixteenths({4}, Float32))}));
}

TEST(an_index_out_of_range_stops_the_kernel) {
  const Setting healthy(emulation::fault, {});
  const Tensor packed = to_gpu(HeapTensor({1, 1, 544}, UInt8));
  const HeapTensor index({1}, Int64);
  assign(index, {3});
  const Tensor out = ops::compute(
      "quantized_embedding", {to_gpu(index), packed, Scalar(0), Scalar(3), Scalar(8), Float32});
  CHECK_THROWS(std::runtime_error, "trapped", to_host(out));
}

TEST(released_buffers_go_back_when_they_are_needed_or_many) {
  Device& gpu = cuda::device(0);
  gpu.empty_cache();
  const auto use = [&](double share) {
    const Tensor tensor = Tensor::empty(gpu, {int64_t(share * kMemoryBytes)}, UInt8);
    launch(CopyTask{tensor.narrow(0, 0, 64), Scalar(1)});
    return tensor;
  };
  const int64_t waits = emulation::device_waits;
  use(0.4);
  CHECK(emulation::device_waits == waits);
  {
    const Tensor large = use(0.8);
    CHECK(emulation::device_waits == waits + 1);
  }
  CHECK(emulation::device_waits == waits + 2 && gpu.allocator().stats().allocated == 0);
}

TEST(pinned_memory_is_not_rounded_up_and_goes_back) {
  constexpr int64_t kBytes = 17 << 20;
  const int64_t before = emulation::pinned_bytes;
  auto buffer = cuda::pinned_buffer(0, kBytes);
  CHECK(emulation::pinned_bytes == before + kBytes);
  buffer = {};
  CHECK(emulation::pinned_bytes == before);
}

TEST(the_emulation_reports_a_spoilt_capture) {
  cudaStream_t stream;
  cudaGraph_t graph;
  void* data;
  RT_CUDA_CALL(cudaStreamCreateWithFlags, &stream, cudaStreamNonBlocking);
  for (bool allocates : {false, true}) {
    RT_CUDA_CALL(cudaStreamBeginCapture, stream, cudaStreamCaptureModeThreadLocal);
    CHECK((allocates ? cudaMalloc(&data, 64) : cudaDeviceSynchronize()) != cudaSuccess);
    CHECK(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated);
  }
}

TEST(a_program_is_one_launch_however_long_its_rows) {
  for (int64_t length : {67, 768, 20000}) {
    const std::vector<Tensor> inputs{to_gpu(sixteenths({length}, DType::Float16))};
    const int64_t before = emulation::launches, waits = emulation::device_waits;
    ops::compute("fused_rows", {inputs, std::string_view("sin x0; layer_norm t0 1e-5")});
    CHECK(emulation::launches - before == 1 && emulation::device_waits == waits);
  }
}

TEST(a_program_reads_the_rows_of_models_16_bytes_at_a_time_and_once) {
  const std::pair<std::string_view, Dims> cases[] = {{"layer_norm x0 1e-5; mul t0 x1", {4, 768}},
                                                     {"rotate_half x0; mul t0 x1", {32, 64}}};
  for (DType dtype : kGpuFloats) {
    for (const auto& [text, shape] : cases) {
      const std::vector inputs{to_gpu(sixteenths(shape, dtype)),
                               to_gpu(sixteenths({shape[1]}, dtype))};
      const Tensor out = Tensor::empty(cuda::device(0), shape, dtype);
      out.device().synchronize();
      const int64_t before = emulation::async_copies;
      launch(RowProgramTask{out, {&out, 1}, inputs, *Program::parse(text), shape, Float32});
      out.device().synchronize();
      CHECK((emulation::async_copies - before) * 16 == 2 * out.distinct_bytes());
    }
  }
}

TEST(operations_do_not_wait_and_only_a_long_tail_takes_a_second_launch) {
  for (const auto& [length, launches] : {std::pair{8192, 1}, {8195, 2}, {67, 1}}) {
    const Tensor x = to_gpu(sixteenths({length}, DType::Float16));
    const int64_t before = emulation::launches, waits = emulation::device_waits;
    ops::compute("silu", {x});
    CHECK(emulation::launches - before == launches && emulation::device_waits == waits);
  }
}

TEST(gated_quantized_layers_are_one_launch_that_fills_the_gpu) {
  const Tensor x = to_gpu(sixteenths({1, 32}, Float32));
  const Tensor packed =
      to_gpu(ops::compute("quantize_rows", {sixteenths({16, 32}, Float32), Scalar(1)}));
  x.device().synchronize();
  const int64_t launches = emulation::launches, waits = emulation::device_waits,
                blocks = emulation::blocks_started;
  const Tensor out = ops::compute("fused_quantized_linear",
                                  {x, std::vector{packed, packed}, Dims{1, 1}, Dims{16, 16}},
                                  {{"activation", std::string_view("silu x0")}, {"gated", true}});
  CHECK(emulation::launches == launches + 1 && emulation::device_waits == waits);
  x.device().synchronize();
  CHECK(emulation::blocks_started - blocks >= emulation::kMultiprocessors);
}

}  // namespace
}  // namespace rt::testing
