#include "graph/executor.h"

#include "core/team.h"
#include "ops/reals.h"
#include "ops/strides.h"

namespace rt::graph {
namespace {

using ops::Value;

constexpr int kUsualItems = 4;

void fill_in(const Binding& binding, const Value& given, const ops::Op& op, ops::Call& call) {
  Value& value = call.values[binding.parameter];
  const Tensor* tensor = std::get_if<Tensor>(&given);
  const Scalar* number = std::get_if<Scalar>(&given);
  require_supported(!tensor || op.dtypes & only(tensor->dtype()), "no kernel for this dtype");
  if (binding.item == Binding::kWhole) {
    const bool takes_list = op.signature.parameters[binding.parameter].kinds & ops::kInts;
    value = number && takes_list ? Value(Dims{number->as<int64_t>()}) : given;
  } else if (tensor) {
    if (binding.item == 0) value.emplace<std::vector<Tensor>>().reserve(kUsualItems);
    std::get<std::vector<Tensor>>(value).push_back(*tensor);
  } else {
    require_supported(number, "an item is neither a tensor nor a number");
    const bool is_real = op.signature.parameters[binding.parameter].kinds & ops::kReals;
    std::get<Dims>(value)[binding.item] =
        is_real ? ops::pack_real(number->as<double>()) : number->as<int64_t>();
  }
}

// The step's donated operand, if no view of it lives on and it fills a buffer of ours.
const Tensor* donated_by(const Step& step, std::span<const Slot> slots) {
  const Tensor* donated =
      step.donated == kNoSlot ? nullptr : std::get_if<Tensor>(&slots[step.donated].value);
  if (!donated || donated->buffer().use_count() != 1 ||
      !strides_match(donated->shape(), donated->strides(),
                     ops::format_strides(donated->shape(), step.donated_format))) {
    return nullptr;
  }
  const auto is_donated = [&](const Binding& binding) { return binding.slot == step.donated; };
  const bool fills =
      donated->numel() * size_of(donated->dtype()) == int64_t(donated->buffer()->bytes());
  return fills && std::ranges::count_if(step.bindings, is_donated) == 1 ? donated : nullptr;
}

// The tensor, or the first of several that share their memory.
const Tensor* tensor_in(const Value& value) {
  const auto* pieces = std::get_if<std::vector<Tensor>>(&value);
  return pieces && !pieces->empty() ? pieces->data() : std::get_if<Tensor>(&value);
}

// Lets a view find what it is a view of: the host's tensor, or the whole of our buffer.
void link_to_base(Slot& out, const Slot& operand) {
  const Tensor *view = tensor_in(out.value), *base = tensor_in(operand.value);
  if (!view || !base || view->buffer() != base->buffer()) return;
  if (view->buffer()) {
    const bool is_part = !std::holds_alternative<Tensor>(out.value) ||
                         view->numel() != base->numel() || !view->is_dense();
    out.whole = operand.whole || !is_part ? operand.whole : std::make_shared<Tensor>(*base);
  } else {
    out.object = operand.object;
    out.is_view = true;
  }
}

// False if the host must take the step, or raise its own error for it. Nothing has been written.
bool run_native(const Step& step, const Device& device, std::span<Slot> slots, DType default_float,
                Slot& out, bool& launched) try {
  if (!step.op || std::ranges::any_of(step.reads, [&](int slot) { return slots[slot].opaque; })) {
    return false;
  }
  ops::Call call;
  if (const Tensor* donated = donated_by(step, slots)) call.destination = *donated;
  call.count = step.literals->size();
  call.default_float = default_float;
  call.in_place = step.in_place;
  std::ranges::copy(*step.literals, call.values);
  for (const Binding& binding : step.bindings) {
    fill_in(binding, slots[binding.slot].value, *step.op, call);
  }
  if (step.destination != kNoSlot) {
    call.destination = std::get<Tensor>(slots[step.destination].value);
  }
  if (!is_native(*step.op, step.op->support_on(device, call))) return false;

  ops::Result result = step.op->run(call);
  launched = !std::holds_alternative<std::monostate>(result.value);
  if (step.destination != kNoSlot) {
    out = slots[step.destination];
  } else if (!launched) {
    out = slots[step.bindings.front().slot];
  } else if (result.indices.defined()) {
    out.value = std::vector{std::get<Tensor>(result.value), result.indices};
  } else {
    out.value = std::move(result.value);
    if (!step.bindings.empty()) link_to_base(out, slots[step.bindings.front().slot]);
  }
  return true;
} catch (const Error&) {
  return false;
}

template <class T>
void prefetch(std::span<const T> items) {
  constexpr size_t kLine = 64;
  const auto bytes = std::as_bytes(items);
  for (size_t at = 0; at < bytes.size(); at += kLine) __builtin_prefetch(&bytes[at]);
  asm volatile("");  // Otherwise GCC finds a function that only prefetches idle, and deletes it.
}

// A model's weights push the plan out of every cache. Each fetch here finds the addresses that it
// needs already fetched, one step earlier.
void prefetch_after(const Plan& plan, size_t index, std::span<const Slot> slots) {
  if (index + 3 >= plan.steps.size()) return;
  prefetch(std::span(&plan.steps[index + 3], 1));
  const Step& later = plan.steps[index + 2];
  prefetch<Binding>(later.bindings);
  prefetch<int>(later.reads);
  prefetch<int>(later.releases);
  for (int slot : plan.steps[index + 1].reads) prefetch(slots.subspan(slot, 1));
}

// The memory of the inputs, in the order in which it is read. Empty where that is not one range.
std::vector<Team::Read> reads_of(const Plan& plan, std::span<const Slot> slots) {
  std::vector<Team::Read> reads;
  reads.reserve(plan.fetches.size());
  for (int slot : plan.fetches) {
    const Tensor* input = slots[slot].opaque ? nullptr : std::get_if<Tensor>(&slots[slot].value);
    const bool is_range = input && input->is_dense();
    reads.push_back(is_range ? Team::Read(input->bytes(), input->numel() * size_of(input->dtype()))
                             : Team::Read());
  }
  return reads;
}

class Execution {
 public:
  Execution(const Plan& plan, std::span<Slot> slots, DType default_float, Host& host)
      : plan_(plan), slots_(slots), default_float_(default_float), host_(host) {}

  void run() {
    while (!is_done()) {
      // torch and signal handlers need the threads, so a team lasts only until the host's turn.
      Stop stop;
      if (wants_team()) {
        Team::lead(reads_, prefetch_bytes_, [&](Team& team) { stop = run_native_steps(&team); });
      } else {
        stop = run_native_steps(nullptr);
      }
      if (stop == Stop::Pause) host_.pause();
      if (stop != Stop::HostStep) continue;
      slots_[step().result] = host_.run(index_, slots_);
      advance();
    }
  }

 private:
  enum class Stop { Done, HostStep, Pause };

  bool is_done() const { return index_ == std::ssize(plan_.steps); }
  const Step& step() const { return plan_.steps[index_]; }

  // With little to read before the host's next step, most steps are too small to share.
  bool wants_team() const {
    if (prefetch_bytes_ == 0) return false;
    int64_t room = prefetch_bytes_;
    int read = index_ > 0 ? plan_.steps[index_ - 1].fetches_end : 0;
    for (const Step& next : std::span(plan_.steps).subspan(index_)) {
      if (!next.op || room < 0) break;
      while (read < next.fetches_end) room -= reads_[read++].size();
    }
    return room < 0;
  }

  Stop run_native_steps(Team* team) {
    while (!is_done()) {
      prefetch_after(plan_, index_, slots_);
      if (team) team->expect_read(step().fetches_end);
      Slot& out = slots_[step().result];
      if (is_watched_) host_.begin_step(index_);
      bool launched = false;
      const bool ran = run_native(step(), *plan_.device, slots_, default_float_, out, launched);
      if (is_watched_) host_.end_step(index_, ran && launched);
      if (!ran) return Stop::HostStep;
      advance();
      if (launched && host_.wants_pause()) return Stop::Pause;
    }
    return Stop::Done;
  }

  void advance() {
    for (int slot : step().releases) slots_[slot] = {};
    ++index_;
  }

  const Plan& plan_;
  const std::span<Slot> slots_;
  const DType default_float_;
  Host& host_;
  const bool is_watched_ = host_.watches_steps();
  const int64_t prefetch_bytes_ = plan_.device->prefetch_bytes();
  const std::vector<Team::Read> reads_ = reads_of(plan_, slots_);
  int index_ = 0;
};

}  // namespace

void execute(const Plan& plan, std::span<Slot> slots, DType default_float, Host& host) {
  Execution(plan, slots, default_float, host).run();
}

}  // namespace rt::graph
