// The executor and its memory plan, without Python.
#include <utility>

#include "plans.h"
#include "tensors.h"

namespace rt::testing {
namespace {

// Gives the outputs, and checks that no other result is left.
std::vector<Slot> run(Plan plan, const Values& input, CountingHost& host) {
  prepare(plan);
  std::vector<Slot> slots(plan.slot_count);
  const Tensor x = Tensor::empty(cpu::device(), {2, std::ssize(input) / 2}, Float32);
  assign(x, input);
  slots[0].value = x;
  execute(plan, slots, Float32, host);
  std::vector<Slot> outputs;
  for (int slot : plan.outputs) outputs.push_back(std::exchange(slots[slot], {}));
  for (const Slot& slot : std::span(slots).subspan(1)) CHECK(slot.value.index() == 0);
  return outputs;
}

TEST(a_plan_runs_its_steps_and_keeps_only_its_outputs) {
  const Plan plan{&cpu::device(),
                  1,
                  {step_of("neg", {0}), step_of("transpose", {1}, {Scalar(0), Scalar(1)}),
                   step_of("mul", {2, 0}), step_of("select", {3}, {Scalar(0), Scalar(-1)})},
                  {4}};
  CountingHost host;
  const std::vector<Slot> slots = run(plan, {1, 2, 3, 4}, host);
  CHECK(values_of(std::get<Tensor>(slots[0].value)) == Values{-6, -16});
  CHECK(slots[0].whole->numel() == 4);

  CHECK(host.native == 4 && host.taken.empty());
}

TEST(the_host_takes_the_steps_that_kernels_decline) {
  const Plan plan{
      &cpu::device(), 1, {step_of("view", {0}, {Dims{3}}), step_of("mul", {0, 1})}, {2}};
  CountingHost host;
  const std::vector<Slot> slots = run(plan, {1, 2}, host);
  CHECK(host.taken == std::vector{0});
  CHECK(values_of(std::get<Tensor>(slots[0].value)) == Values{7, 14});
}

TEST(a_donated_operand_is_written_over_only_if_nothing_else_sees_it) {
  const auto allocated_for_sum = [](std::vector<int> outputs) {
    Plan plan{&cpu::device(),
              1,
              {step_of("neg", {0}), step_of("detach", {1}), step_of("add", {1, 0}, {Scalar(3)})},
              std::move(outputs)};
    plan.steps[2].donated = 1;
    CountingHost host;
    CachingAllocator& allocator = cpu::device().allocator();
    const size_t before = allocator.stats().allocated;
    allocator.reset_peak();
    const std::vector<Slot> slots = run(plan, {1, 2}, host);
    CHECK(values_of(std::get<Tensor>(slots[0].value)) == Values{2, 4});
    return (allocator.stats().peak - before) / (2 * sizeof(float)) - 2;
  };
  CHECK(allocated_for_sum({3}) == 0);
  CHECK(allocated_for_sum({3, 1}) == 1);
  CHECK(allocated_for_sum({3, 2}) == 1);
}

TEST(a_chain_of_steps_takes_two_slots) {
  Plan plan{&cpu::device(), 1, {}, {50}};
  for (int slot = 0; slot < 50; ++slot) plan.steps.push_back(step_of("neg", {slot}));
  prepare(plan);
  CHECK(plan.slot_count == 3);
}

TEST(a_plan_that_reads_ahead_is_refused) {
  Plan plan{&cpu::device(), 1, {step_of("neg", {1})}, {1}};
  CHECK_THROWS(InvalidArgument, "before it is written", prepare(plan));
}

}  // namespace
}  // namespace rt::testing
