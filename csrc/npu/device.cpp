#include "npu/device.h"

#include "common/op_info.h"
#include "core/registry.h"
#include "npu/arena.h"
#include "npu/clock.h"
#include "npu/kernels.h"

namespace rt::npu {
namespace {

constexpr SimulatedKernels kKernels;

FallbackReason why_unsupported(const OpInfo& op) {
  constexpr FallbackReason kNoKernel = "the device has no kernel for this operation";
  const auto is = [&](std::string_view name) { return name == op.name; };
  switch (op.family) {
    case OpFamily::Indexing:
      if (is("cat") || is("stack")) return "the device does not join tensors";
      return is("index_copy") ? kNoKernel : "the device does not look up indices";
    case OpFamily::Conversion: return is("double") ? "the device has no float64" : nullptr;
    case OpFamily::Matmul: return is("grouped_mm") ? kNoKernel : nullptr;
    case OpFamily::Quantized:
      return is("quantize_rows") || is("fused_quantized_linear") || is("quantized_linear_backward")
                 ? kNoKernel
                 : nullptr;
    case OpFamily::Pooling:
    case OpFamily::Fused: return std::string_view(op.name).ends_with("3d") ? kNoKernel : nullptr;
    case OpFamily::Volume:
    case OpFamily::Resampling:
    case OpFamily::TransposedConvolution:
    case OpFamily::Recurrent:
    case OpFamily::Bag:
    case OpFamily::Selection:
    case OpFamily::Gradient:
    case OpFamily::Optimizer:
    case OpFamily::Packed: return kNoKernel;
    default: return nullptr;
  }
}

// Only its clock is simulated: tasks finish before they return.
class SimulatedDevice final : public Device {
 public:
  // Without a cache, sizes are not rounded up, and tensors can fill the whole capacity.
  explicit SimulatedDevice(int index)
      : Device(message("npu:", index), MemoryKind::Mapped, std::make_unique<Arena>(), 0) {}

  Support supports(const OpInfo& op, Operands) const override {
    const FallbackReason reason = why_unsupported(op);
    return {reason ? Support::No : Support::Yes, reason};
  }
  const Kernels& kernels() const override { return kKernels; }

  void empty_cache() override {
    const std::lock_guard lock(allocator().mutex());
    Arena::release_cached_pages();
  }

  void record_transfer(Transfer transfer, int64_t bytes) override {
    npu::record_transfer(transfer, bytes);
  }
  void begin_launch() override { npu::begin_launch(); }
  void end_launch() override { npu::end_launch(); }
};

}  // namespace

Device& device(int index) {
  static const auto devices = [] {
    std::array<Device*, kDeviceCount> all;
    for (int i = 0; i < kDeviceCount; ++i)
      all[i] = &register_device(std::make_unique<SimulatedDevice>(i));
    return all;
  }();
  return *devices[index];
}

}  // namespace rt::npu
