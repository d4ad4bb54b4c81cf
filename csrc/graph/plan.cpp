// The plan fixes when each value dies, not where it lives: sizes may differ on every call. The
// allocator hands out the block freed last, so a graph cycles through a few that stay in cache.
#include <numeric>

#include "graph/plan.h"

namespace rt::graph {
namespace {

void find_last_reads(Plan& plan) {
  const int count = plan.input_count + plan.steps.size();
  std::vector<bool> needed_later(count);
  for (int slot : plan.outputs) {
    require(slot >= 0 && slot < count, "an output is not a slot");
    needed_later[slot] = true;
  }
  for (int result = count - 1; result >= plan.input_count; --result) {
    Step& step = plan.steps[result - plan.input_count];
    step.releases.clear();
    if (!needed_later[result]) step.releases.push_back(result);
    for (int slot : step.reads) {
      require(slot >= 0 && slot < result, "a step reads a slot before it is written");
      if (!needed_later[slot] && slot >= plan.input_count) step.releases.push_back(slot);
      needed_later[slot] = true;
    }
    if (std::ranges::count(step.releases, step.donated) == 0) step.donated = kNoSlot;
  }
  plan.used_inputs.clear();
  for (int slot = 0; slot < plan.input_count; ++slot) {
    if (needed_later[slot]) plan.used_inputs.push_back(slot);
  }
}

// A few slots stay in the processor's cache, where one for each step would not.
void reuse_slots(Plan& plan) {
  std::vector<int> renamed(plan.input_count), free;
  std::iota(renamed.begin(), renamed.end(), 0);
  const auto rename = [&](int& slot) { slot = slot == kNoSlot ? slot : renamed.at(slot); };
  plan.slot_count = plan.input_count;
  for (Step& step : plan.steps) {
    if (free.empty()) free.push_back(plan.slot_count++);
    renamed.push_back(step.result = free.back());
    free.pop_back();
    for (Binding& binding : step.bindings) rename(binding.slot);
    std::ranges::for_each(step.reads, rename);
    std::ranges::for_each(step.releases, rename);
    rename(step.destination);
    rename(step.donated);
    free.insert(free.end(), step.releases.begin(), step.releases.end());
  }
  std::ranges::for_each(plan.outputs, rename);
}

void list_fetches(Plan& plan) {
  for (Step& step : plan.steps) {
    for (int slot : step.reads) {
      if (step.op && slot < plan.input_count) plan.fetches.push_back(slot);
    }
    step.fetches_end = plan.fetches.size();
  }
}

}  // namespace

void prepare(Plan& plan) {
  for (Step& step : plan.steps) {
    if (step.op && !is_native(*step.op, step.op->support_on(*plan.device))) step.op = nullptr;
  }
  find_last_reads(plan);
  list_fetches(plan);
  reuse_slots(plan);
}

}  // namespace rt::graph
