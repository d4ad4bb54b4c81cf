// A device that only this file knows goes through the registry, the operations and the executor.
#include "common/buffer_device.h"
#include "core/registry.h"
#include "cpu/host_memory.h"
#include "ops/invoke.h"
#include "plans.h"
#include "tensors.h"

namespace rt::testing {
namespace {

// Its one kernel negates dense float32 tensors.
class Negator final : public Device, Kernels {
 public:
  Negator() : Device("negator:0", MemoryKind::Mapped, std::make_unique<cpu::HostMemory>(), 0) {}

  Support supports(const OpInfo& op, Operands operands) const override {
    if (op.name != std::string_view("neg")) return {Support::No, "it only negates"};
    if (operands.empty()) return {};
    if (operands[0]->dtype() != Float32) return {Support::No, "it only has float32"};
    return operands[0]->numel() > 1 ? Support{} : Support{Support::TorchIsFaster, "too small"};
  }
  const Kernels& kernels() const override { return *this; }
  void record_transfer(Transfer transfer, int64_t bytes) override {
    (transfer == Transfer::ToDevice ? received : sent) += bytes;
  }

  mutable int tasks = 0;
  int64_t received = 0, sent = 0;

 private:
  using Kernels::run;
  void run(const ElementwiseTask& task) const override {
    ++tasks;
    const float* input = task.inputs[0].tensor->data<float>();
    std::transform(input, input + task.out.numel(), task.out.data<float>(), std::negate());
  }
};

Negator& fresh_negator() {
  static auto& device = static_cast<Negator&>(register_device(std::make_unique<Negator>()));
  device.tasks = device.received = device.sent = 0;
  return device;
}

Tensor pair_on(Device& device, float first, float second) {
  const float values[] = {first, second};
  const Tensor tensor = Tensor::empty(device, {2}, Float32);
  device.copy_from_host(tensor.bytes(), values, sizeof values);
  return tensor;
}

TEST(the_registry_finds_a_device_by_its_name_and_by_its_memory) {
  Negator& device = fresh_negator();
  CHECK(find_device("negator:0") == &device && !find_device("negator:1") &&
        !find_device("negator"));
  CHECK(mapped_device_at(pair_on(device, 1, 2).bytes() + 4) == &device);
  CHECK(!mapped_device_at(pair_on(cpu::device(), 1, 2).bytes()));
  CHECK(&host_device() == &cpu::device());
  CHECK_THROWS(InvalidArgument, "already a device", register_device(std::make_unique<Negator>()));
}

TEST(an_operation_runs_on_the_device_of_its_operands) {
  Negator& device = fresh_negator();
  const Tensor result = ops::compute("neg", {pair_on(device, 1, -2)});
  float values[2];
  device.copy_to_host(values, result.bytes(), sizeof values);
  CHECK(&result.device() == &device && values[0] == -1 && values[1] == 2);
  CHECK(device.tasks == 1 && device.received == 8 && device.sent == 8);
}

TEST(a_device_declines_before_anything_is_allocated_or_launched) {
  Negator& device = fresh_negator();
  const Tensor x = pair_on(device, 1, 2);
  device.allocator().reset_peak();
  CHECK_THROWS(Unsupported, "it only negates", ops::compute("exp", {x}));
  CHECK(device.tasks == 0 && device.allocator().stats().peak == 8);
}

TEST(a_device_is_shown_the_operands) {
  Negator& device = fresh_negator();
  const Tensor pair = pair_on(device, 1, 2), integers = Tensor::empty(device, {2}, Int32);
  const auto leaves_to_host = [&](const Tensor& input) {
    Plan plan{&device, 1, {step_of("neg", {0})}, {1}};
    prepare(plan);
    std::vector<Slot> slots(plan.slot_count);
    slots[0].value = input;
    CountingHost host;
    execute(plan, slots, Float32, host);
    return !host.taken.empty();
  };
  CHECK(leaves_to_host(integers) && leaves_to_host(pair.narrow(0, 0, 1)) && device.tasks == 0);
  CHECK(!leaves_to_host(pair));
  // Without torch, a call that torch is faster at still runs.
  CHECK(values_of(ops::compute("neg", {pair.narrow(0, 0, 1)})) == Values{-1});
  CHECK_THROWS(Unsupported, "only has float32", ops::compute("neg", {integers}));
}

TEST(operands_on_two_devices_are_invalid) {
  const Tensor here = pair_on(cpu::device(), 1, 2), there = pair_on(fresh_negator(), 1, 2);
  CHECK_THROWS(InvalidArgument, "two devices", ops::compute("add", {here, there}));
}

TEST(a_plan_leaves_to_the_host_what_its_device_lacks) {
  Negator& device = fresh_negator();
  Plan plan{&device,
            1,
            {step_of("neg", {0}), step_of("exp", {1}), step_of("view", {1}, {Dims{2, 1}})},
            {3}};
  prepare(plan);
  std::vector<Slot> slots(plan.slot_count);
  slots[0].value = pair_on(device, 3, 4);
  CountingHost host;
  execute(plan, slots, Float32, host);
  const Tensor& result = std::get<Tensor>(slots[plan.outputs[0]].value);
  CHECK(&result.device() == &device && result.shape() == Dims{2, 1});
  CHECK(values_of(result) == Values{-3, -4});
  CHECK(host.taken == std::vector{1} && host.native == 2 && device.tasks == 1);
}

TEST(a_buffer_device_reuses_its_gaps_and_stays_within_its_memory) {
  alignas(64) static std::byte memory[5 * 64];
  const auto device = make_buffer_device("buffer:0", std::span(memory).subspan(1), {});
  const auto block = [&](int64_t bytes) { return Tensor::empty(*device, {bytes}, UInt8); };
  Tensor first = block(128);
  const Tensor second = block(64);
  CHECK(first.bytes() == memory + 64 && second.bytes() == memory + 192);
  CHECK_THROWS(OutOfMemory, "buffer:0", block(65));
  first = {};
  CHECK(block(65).bytes() == memory + 64);
  CHECK_THROWS(OutOfMemory, "buffer:0", block(129));
}

}  // namespace
}  // namespace rt::testing
