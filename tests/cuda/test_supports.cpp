// What a GPU says before anything runs, and what a graph makes of it.
#include "cpu_reference.h"
#include "plans.h"

namespace rt::testing {
namespace {

Support answer(std::string_view name, const std::vector<Tensor>& tensors) {
  std::vector<const Tensor*> operands;
  for (const Tensor& tensor : tensors) operands.push_back(&tensor);
  return cuda::supports(*overloads_named(name).front(), operands);
}

TEST(what_a_fused_kernel_cannot_run_is_known_beforehand) {
  const HeapTensor one = sixteenths({1}, Float32);
  const Tensor row = one.expand({1 << 16}), column = one.expand({1 << 15, 1});
  CHECK(answer("row_program", {row, column.narrow(0, 1, (1 << 15) - 1)}).answer == Support::Yes);
  CHECK(answer("row_program", {row, column}).answer == Support::No);
  CHECK(answer("row_program", {sixteenths({8}, Float64)}).answer == Support::No);

  const HeapTensor x = sixteenths({2, 8}, Float32), weight = sixteenths({8, 8}, Float32);
  CHECK(answer("fused_linear", {x, weight}).answer == Support::Yes);
  CHECK(answer("fused_linear", {x, weight.transpose(0, 1)}).answer == Support::TorchIsFaster);
  CHECK(answer("fused_linear", {weight, weight}).answer == Support::TorchIsFaster);
}

TEST(a_graph_makes_its_own_copies_unless_it_joins_many_tensors) {
  const auto joining = [](int pieces) {
    Step step = step_of("cat", std::vector(pieces, 1));
    for (int item = 0; Binding& binding : step.bindings) binding = {0, item++, 1};
    step.literals =
        std::make_shared<std::vector<ops::Value>>(std::vector<ops::Value>{{}, Scalar(0)});
    return step;
  };
  Plan plan{
      &cuda::device(0), 1, {step_of("clone", {0}, {ops::Value{}}), joining(2), joining(5)}, {2, 3}};
  prepare(plan);
  const HeapTensor x = sixteenths({3, 8}, Int64);
  std::vector<Slot> slots(plan.slot_count);
  slots[0].value = to_gpu(x);
  CountingHost host;
  execute(plan, slots, Float32, host);
  CHECK(host.native == 2 && host.taken == std::vector{2});
  expect_same("cat", ops::compute("cat", {std::vector<Tensor>{x, x}}),
              std::get<Tensor>(slots[plan.outputs[0]].value), kExact);
}

}  // namespace
}  // namespace rt::testing
