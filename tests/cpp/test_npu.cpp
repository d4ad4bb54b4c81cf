#include "core/registry.h"
#include "npu/clock.h"
#include "npu/device.h"
#include "ops/invoke.h"
#include "tensors.h"

namespace rt::testing {
namespace {

// One multiply-add and one byte a second, so that times can be counted by hand.
void configure(uint64_t capacity, bool half_matmuls = true) {
  npu::configure({{}, capacity, half_matmuls});
  npu::take_usage();
}

Tensor on_npu(const Tensor& source) {
  const Tensor copy =
      Tensor::empty(npu::device(0), source.shape(), source.strides(), source.dtype());
  npu::device(0).copy_from_host(
      copy.bytes(), source.bytes(),
      span_of(source.shape(), source.strides()) * size_of(source.dtype()));
  return copy;
}

TEST(an_arena_knows_exactly_its_own_addresses) {
  configure(256);
  const std::byte* freed;
  {
    const Tensor first = Tensor::empty(npu::device(0), {256}, UInt8);
    const Tensor second = Tensor::empty(npu::device(1), {0}, UInt8);
    CHECK(mapped_device_at(first.bytes() + 255) == &npu::device(0));
    CHECK(mapped_device_at(first.bytes() + 256) != &npu::device(0));
    CHECK(mapped_device_at(second.bytes()) == &npu::device(1));
    CHECK(!mapped_device_at(&freed));
    CHECK_THROWS(OutOfMemory, "npu:0", Tensor::empty(npu::device(0), {1}, UInt8));
    freed = first.bytes();
  }
  CHECK(!mapped_device_at(freed));
}

TEST(the_npu_multiplies_rounded_operands_in_any_layout) {
  for (const Layout layout : {Contiguous, Transposed, PaddedRows, Spaced}) {
    configure(1 << 20);
    const HeapTensor a = random_tensor({2, 7, 33}, Float32, layout);
    const HeapTensor b = random_tensor({33, 19}, Float32, layout);
    const Tensor result = ops::compute("matmul", {on_npu(a), on_npu(b).expand({2, 33, 19})});
    const auto half = [](const Tensor& tensor) { return ops::compute("half", {tensor}); };
    const Values expected = values_of(ops::compute("matmul", {half(a), half(b)}));
    const Values actual = values_of(result);
    for (size_t i = 0; i < actual.size(); ++i) {
      CHECK(actual[i] == float(rt::Float16(actual[i])));
      CHECK(std::abs(actual[i] - expected[i]) <= 1e-3 * std::abs(expected[i]) + 1e-6);
    }
    CHECK(npu::take_usage().multiply_adds == 2 * 7 * 33 * 19);
  }
}

TEST(a_prefetch_hides_behind_compute_but_not_behind_other_dma) {
  configure(0);
  npu::start_prefetch(100);
  npu::record_task({.cycles = 60, .dma_bytes = 10});
  npu::finish_prefetch(100);
  const npu::Usage used = npu::take_usage();
  // The task takes 70 seconds, and leaves the DMA idle for 60 of them.
  CHECK(used.seconds == 70 + 40);
  CHECK(used.bytes_to_device == 100);
}

}  // namespace
}  // namespace rt::testing
