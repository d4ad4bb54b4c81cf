// Turns a program's steps into instructions, at most one for each step and each output.
#include <optional>
#include <utility>

#include "cuda/kernels/row_arguments.cuh"

namespace rt::cuda {
namespace {

using Action = Program::Action;
using Argument = Program::Argument;
using enum Instruction::Flag;

constexpr int kMostInstructions = std::extent_v<decltype(RowArguments::code)>;

bool same(Argument a, Argument b) { return a.source == b.source && a.index == b.index; }

std::optional<DType> rounding_of(const Program::Step& step) {
  if (step.action == Action::ToBFloat16) return DType::BFloat16;
  if (step.action == Action::ToFloat16) return DType::Float16;
  return {};
}

uint32_t staged_as(const RowTensor& input) {
  if (input.access & (Access::kHalfOctets | Access::kHalfQuads)) {
    return input.dtype == DType::BFloat16 ? Source::kBFloat16s : Source::kFloat16s;
  }
  if (input.access == Access::kBoolQuads) return Source::kBools;
  return input.access == Access::kSingle ? Source::kSingle : Source::kFloats;
}

class Lowering {
 public:
  Lowering(const Program& program, RowArguments& arguments)
      : program_(program), arguments_(arguments) {
    arguments.inputs = program.inputs;
    for (int i = 0; i < program.inputs; ++i) {
      arguments.tensors[i].cell = needs.cells;
      arguments.stages_elements |= arguments.tensors[i].access >= Access::kElements;
      needs.cells += cells_of(staged_as(arguments.tensors[i]));
    }
    const int steps = program.steps.size();
    for (int index = 0; index < steps; ++index) resolve(index);
    for (int output : program.outputs) count_use(steps_[output].value);
    for (int index = 0; index < steps; ++index) {
      if (starts_softmax(index)) {
        const Draft draft{
            {Argument::Step, index + 4}, 1, {resolved(program.steps[index].arguments[0])}};
        emit(draft, Opcode::Softmax).earlier_totals = std::exchange(needs.totals, needs.totals + 2);
        index += 4;
      } else if (same(steps_[index].value, {Argument::Step, index})) {
        emit_step(index);
      }
      emit_stores(index);
    }
    follow_accumulator();
    assign_cells();
  }

  RowNeeds needs{};

 private:
  struct Step {
    Argument value;  // Itself, or the earlier value that it merely repeats.
    bool is_single;
    int uses, last_read = -1;  // The last instruction that finds it in its cells.
    uint16_t cell;
  };

  // An instruction, before its values have places.
  struct Draft {
    Argument result;
    int arity;
    Argument operands[kMaxArity];
    bool starts_in_accumulator = false;
  };

  Argument resolved(Argument argument) const {
    return argument.source == Argument::Step ? steps_[argument.index].value : argument;
  }
  bool is_one(Argument value) const {
    return value.source == Argument::Number && program_.numbers[value.index] == 1;
  }
  bool is_single(Argument value) const {
    if (value.source == Argument::Step) return steps_[value.index].is_single;
    return value.source == Argument::Number ||
           arguments_.tensors[value.index].access == Access::kSingle;
  }
  const RowTensor& output(int number) const { return arguments_.tensors[program_.inputs + number]; }
  void count_use(Argument value) {
    if (value.source == Argument::Step) ++steps_[value.index].uses;
  }

  bool has_precision(Argument value, DType dtype) const {
    if (value.source != Argument::Step) {
      return value.source == Argument::Input && arguments_.tensors[value.index].dtype == dtype;
    }
    const Program::Step& step = program_.steps[value.index];
    if (step.action == Action::RotateHalf) return has_precision(resolved(step.arguments[0]), dtype);
    return rounding_of(step) == dtype;
  }

  // Whether the value is of that precision already, or else is only stored in it.
  bool needs_no_rounding(int index, Argument value, DType dtype) const {
    if (has_precision(value, dtype)) return true;
    for (int i = 0; i < std::ssize(program_.outputs); ++i) {
      if (program_.outputs[i] == index && output(i).dtype != dtype) return false;
    }
    for (const Program::Step& later : std::span(program_.steps).subspan(index + 1)) {
      for (Argument argument : later.arguments) {
        if (same(argument, {Argument::Step, index})) return false;
      }
    }
    return true;
  }

  // Graphs write a cast as a product with 1, and round after every step.
  void resolve(int index) {
    const Program::Step& step = program_.steps[index];
    const Argument first = resolved(step.arguments[0]);
    const std::optional<DType> rounding = rounding_of(step);
    const bool repeats = rounding ? needs_no_rounding(index, first, *rounding)
                         : step.reduces()
                             ? is_single(first)
                             : step.action == Action::Elementwise &&
                                   step.op == ElementwiseOp::mul && is_one(step.arguments[1]);
    steps_[index].value = repeats ? first : Argument{Argument::Step, index};
    if (repeats) return;
    bool single = true;
    for (Argument argument : step.arguments) {
      count_use(resolved(argument));
      single &= is_single(resolved(argument));
    }
    steps_[index].is_single = single || step.reduces();
  }

  // amax x; sub x t0 1; exp t1; sum t2; div t2 t3, where nothing else needs the first four.
  bool starts_softmax(int first) const {
    if (first + 4 >= std::ssize(program_.steps)) return false;
    const Program::Step* step = &program_.steps[first];
    const auto is = [&](int i, ElementwiseOp op) {
      return step[i].action == Action::Elementwise && step[i].op == op;
    };
    const auto reads = [&](int i, int argument, int earlier, int uses) {
      return same(step[i].arguments[argument], {Argument::Step, first + earlier}) &&
             steps_[first + earlier].uses == uses;
    };
    return step[0].action == Action::Max && is(1, ElementwiseOp::sub) &&
           is(2, ElementwiseOp::exp) && step[3].action == Action::Sum &&
           is(4, ElementwiseOp::div) && same(step[1].arguments[0], step[0].arguments[0]) &&
           is_one(step[1].arguments[2]) && reads(1, 1, 0, 1) && reads(2, 0, 1, 1) &&
           reads(3, 0, 2, 2) && reads(4, 0, 2, 2) && reads(4, 1, 3, 1);
  }

  Instruction& emit(const Draft& draft, Opcode opcode, uint32_t flags = 0) {
    if (draft.result.source == Argument::Step && is_single(draft.result)) flags |= kIsSingle;
    drafts_[arguments_.instructions] = draft;
    return arguments_.code[arguments_.instructions++] = {uint32_t(opcode) | flags, 0, {}, 0, 0, 0};
  }

  // The last instruction, if it gives that value and has none of these flags.
  Instruction* last_giving(Argument value, uint32_t without) {
    const int last = arguments_.instructions - 1;
    const bool suits =
        last >= 0 && same(value, drafts_[last].result) && !(arguments_.code[last].flags & without);
    return suits ? arguments_.code + last : nullptr;
  }

  void emit_step(int index) {
    const Program::Step& step = program_.steps[index];
    Draft draft{{Argument::Step, index}, 0, {}};
    for (Argument argument : step.arguments) draft.operands[draft.arity++] = resolved(argument);
    if (step.action == Action::Elementwise) return emit_elementwise(draft, step.op);
    if (const auto rounding = rounding_of(step)) return emit_rounding(draft, *rounding);
    if (step.action == Action::RotateHalf) return void(emit(draft, Opcode::Copy, kRotates));
    static_assert(int(Action::RmsNorm) - int(Action::Sum) ==
                  int(Opcode::RmsNorm) - int(Opcode::Sum));
    const auto opcode = Opcode(int(Opcode::Sum) + int(step.action) - int(Action::Sum));
    const bool normalizes = opcode == Opcode::LayerNorm || opcode == Opcode::RmsNorm;
    emit(draft, opcode, normalizes ? kNormalizes : Instruction::Flag{}).earlier_totals =
        needs.totals;
    if (normalizes && is_single(draft.result)) return;
    needs.totals += opcode == Opcode::LayerNorm ? 2 : 1;
  }

  void emit_elementwise(Draft draft, ElementwiseOp op) {
    using enum ElementwiseOp;
    if (is_single(draft.result) || !(is_unrolled(op) || op == where)) {
      emit(draft, Opcode(op), kByQuads);
    } else if (op == where) {
      std::swap(draft.operands[0], draft.operands[2]);
      emit(draft, Opcode::Unless, kIsBinary);
    } else if ((op == add || op == sub) && is_one(draft.operands[2])) {
      draft.arity = 2;
      op == add ? emit(draft, Opcode(add), kIsBinary | kAdds)
                : emit(draft, Opcode::Minus, kIsBinary);
    } else if (op == mul) {
      emit_product(draft);
    } else {
      emit(draft, Opcode(op), draft.arity > 1 ? kIsBinary : Instruction::Flag{});
    }
  }

  // It takes the place of a rotation that serves only as its first factor.
  void emit_product(Draft draft) {
    uint32_t flags = kIsBinary | kMultiplies;
    Argument& factor = draft.operands[0];
    const Instruction* last = last_giving(factor, kIsBinary | kToBFloat16 | kToFloat16);
    if (last && last->flags & kRotates && steps_[factor.index].uses == 1) {
      factor = drafts_[--arguments_.instructions].operands[0];
      flags |= kRotates;
    }
    emit(draft, Opcode(ElementwiseOp::mul), flags);
  }

  // It joins the instruction before it, if nothing needs that one's result unrounded.
  void emit_rounding(const Draft& draft, DType dtype) {
    const uint32_t flag = dtype == DType::BFloat16 ? kToBFloat16 : kToFloat16;
    const Argument value = draft.operands[0];
    Instruction* last = last_giving(value, kToBFloat16 | kToFloat16);
    if (last && value.source == Argument::Step && steps_[value.index].uses == 1) {
      drafts_[last - arguments_.code].result = draft.result;
      last->flags |= flag;
    } else {
      emit(draft, Opcode::Copy, flag);
    }
  }

  void emit_stores(int index) {
    const Argument value = steps_[index].value;
    for (int i = 0; i < std::ssize(program_.outputs); ++i) {
      if (program_.outputs[i] != index) continue;
      Instruction* last = last_giving(value, kByQuads | kStores);
      if (!last) last = &emit({value, 1, {value}}, Opcode::Copy);
      last->flags |= kStores;
      last->stored = program_.inputs + i;
    }
  }

  // Finds the operands that are still in the accumulator. The others are read from cells.
  void follow_accumulator() {
    Argument held{Argument::Step, -1};
    for (int at = 0; at < arguments_.instructions; ++at) {
      const uint32_t flags = arguments_.code[at].flags;
      auto& [result, arity, operands, starts_in_accumulator] = drafts_[at];
      const bool commutes = flags & (kAdds | kMultiplies) && !(flags & kRotates);
      if (commutes && same(operands[1], held)) std::swap(operands[0], operands[1]);
      if (!(flags & kByQuads))
        starts_in_accumulator = same(operands[0], std::exchange(held, result));
      for (int i = starts_in_accumulator; i < arity; ++i) {
        if (operands[i].source == Argument::Step) steps_[operands[i].index].last_read = at;
      }
    }
  }

  void assign_cells() {
    for (int at = 0; at < arguments_.instructions; ++at) {
      Instruction& instruction = arguments_.code[at];
      const auto& [result, arity, operands, starts_in_accumulator] = drafts_[at];
      for (int i = starts_in_accumulator; i < arity; ++i) {
        instruction.sources |= source_of(operands[i]) << i * Source::kBits;
        instruction.operands[i] = word_for(operands[i]);
      }
      if (same(result, operands[0])) continue;  // It only stores.
      Step& step = steps_[result.index];
      if (step.last_read < 0 && !(instruction.flags & kByQuads)) continue;
      instruction.flags |= kSaves;
      instruction.saved = step.cell = take_cells(cells_of(source_of(result)), at, step.last_read);
    }
  }

  uint32_t source_of(Argument value) const {
    if (value.source == Argument::Number) return Source::kNumber;
    if (value.source == Argument::Input) return staged_as(arguments_.tensors[value.index]);
    return is_single(value) ? Source::kSingle : Source::kFloats;
  }

  uint32_t word_for(Argument value) const {
    if (value.source == Argument::Input) return arguments_.tensors[value.index].cell;
    if (value.source == Argument::Step) return steps_[value.index].cell;
    return std::bit_cast<uint32_t>(float(program_.numbers[value.index]));
  }

  // An instruction reads a quad before it writes that quad, so it may take its operand's cells.
  uint16_t take_cells(int size, int at, int until) {
    Slot* slot = std::find_if(slots_, slots_ + slot_count_, [&](const Slot& candidate) {
      return candidate.size == size && candidate.busy_until <= at;
    });
    if (slot == slots_ + slot_count_) {
      slots_[slot_count_++] = {needs.cells, size, 0};
      needs.cells += size;
    }
    slot->busy_until = until;
    return slot->first;
  }

  struct Slot {
    int first, size, busy_until;
  };

  const Program& program_;
  RowArguments& arguments_;
  Step steps_[Program::kMaxSteps] = {};
  Draft drafts_[kMostInstructions];
  Slot slots_[Program::kMaxSteps];
  int slot_count_ = 0;
};

}  // namespace

RowNeeds lower(const Program& program, RowArguments& arguments) {
  return Lowering(program, arguments).needs;
}

}  // namespace rt::cuda
