// Turns a program's steps into instructions, at most one for each step and each output.
#include <optional>

#include "cuda/kernels/row_arguments.cuh"

namespace rt::cuda {
namespace {

using Action = Program::Action;
using Argument = Program::Argument;
using Form = Instruction::Form;

constexpr int kMostInstructions = std::extent_v<decltype(RowArguments::code)>;

bool same(Argument a, Argument b) { return a.source == b.source && a.index == b.index; }

std::optional<DType> rounding_of(const Program::Step& step) {
  if (step.action == Action::ToBFloat16) return DType::BFloat16;
  if (step.action == Action::ToFloat16) return DType::Float16;
  return {};
}

Source staged_as(const RowTensor& input) {
  switch (input.access) {
    case Access::HalfOctets:
    case Access::HalfQuads:
      return input.dtype == DType::BFloat16 ? Source::BFloat16s : Source::Float16s;
    case Access::BoolQuads: return Source::Bools;
    case Access::Single: return Source::Single;
    default: return Source::Floats;
  }
}

class Lowering {
 public:
  Lowering(const Program& program, RowArguments& arguments)
      : program_(program), arguments_(arguments) {
    arguments.inputs = program.inputs;
    for (int i = 0; i < program.inputs; ++i) {
      arguments.tensors[i].cell = needs.cells;
      needs.cells += cells_of(staged_as(arguments.tensors[i]));
    }
    const int steps = program.steps.size();
    for (int index = 0; index < steps; ++index) resolve(index);
    for (int output : program.outputs) count_use(steps_[output].value);
    for (int index = 0; index < steps; ++index) {
      if (same(steps_[index].value, {Argument::Step, index})) emit_step(index);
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
    int result, arity;  // The result is a step, or -1.
    Argument operands[kMaxArity];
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
           arguments_.tensors[value.index].access == Access::Single;
  }
  const RowTensor& output(int number) const { return arguments_.tensors[program_.inputs + number]; }
  void count_use(Argument value) {
    if (value.source == Argument::Step) ++steps_[value.index].uses;
  }

  // Whether the value is of that precision already, or else is only stored in it.
  bool needs_no_rounding(int index, Argument value, DType dtype) const {
    if (value.source == Argument::Input && arguments_.tensors[value.index].dtype == dtype)
      return true;
    if (value.source == Argument::Step && rounding_of(program_.steps[value.index]) == dtype)
      return true;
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

  Instruction& emit(const Draft& draft, Form form, Opcode opcode) {
    drafts_[arguments_.instructions] = draft;
    const bool single = draft.result >= 0 && steps_[draft.result].is_single;
    return arguments_.code[arguments_.instructions++] = {
               form, opcode, DType::Float32, single, 0, {}, Instruction::kUnsaved, {}};
  }

  void emit_step(int index) {
    const Program::Step& step = program_.steps[index];
    Draft draft{index, 0, {}};
    for (Argument argument : step.arguments) draft.operands[draft.arity++] = resolved(argument);
    if (step.action == Action::Elementwise) return emit_elementwise(draft, step.op);
    if (const auto rounding = rounding_of(step)) return emit_rounding(draft, *rounding);
    static_assert(int(Action::RotateHalf) - int(Action::Sum) ==
                  int(Opcode::RotateHalf) - int(Opcode::Sum));
    const auto opcode = Opcode(int(Opcode::Sum) + int(step.action) - int(Action::Sum));
    emit(draft, Form::Unary, opcode).index = needs.totals;
    needs.totals += opcode == Opcode::LayerNorm ? 2 : opcode != Opcode::RotateHalf;
  }

  void emit_elementwise(Draft draft, ElementwiseOp op) {
    Opcode opcode = Opcode(op);
    Form form = draft.arity == 1 ? Form::Unary : Form::Binary;
    if (steps_[draft.result].is_single || !(is_unrolled(op) || op == ElementwiseOp::where)) {
      form = Form::ByQuads;
    } else if (op == ElementwiseOp::where) {
      opcode = Opcode::Unless;
      std::swap(draft.operands[0], draft.operands[2]);
    } else if ((op == ElementwiseOp::add || op == ElementwiseOp::sub) &&
               is_one(draft.operands[2])) {
      opcode = op == ElementwiseOp::add ? Opcode::Plus : Opcode::Minus;
      draft.arity = 2;
    }
    emit(draft, form, opcode);
  }

  // It joins the instruction before it, if nothing needs that one's result unrounded.
  void emit_rounding(const Draft& draft, DType dtype) {
    const int last = arguments_.instructions - 1;
    const Argument value = draft.operands[0];
    if (last >= 0 && same(value, {Argument::Step, drafts_[last].result}) &&
        steps_[value.index].uses == 1 && arguments_.code[last].rounding == DType::Float32) {
      drafts_[last].result = draft.result;
      arguments_.code[last].rounding = dtype;
    } else {
      emit(draft, Form::Unary, Opcode::Copy).rounding = dtype;
    }
  }

  void emit_stores(int index) {
    for (int i = 0; i < std::ssize(program_.outputs); ++i) {
      if (program_.outputs[i] != index) continue;
      emit({-1, 1, {steps_[index].value}}, Form::Unary, Opcode::Store).index = program_.inputs + i;
    }
  }

  // Finds the operands that are still in the accumulator. The others are read from cells.
  void follow_accumulator() {
    Argument held{Argument::Step, -1};
    for (int at = 0; at < arguments_.instructions; ++at) {
      Instruction& instruction = arguments_.code[at];
      auto& [result, arity, operands] = drafts_[at];
      const bool commutes =
          instruction.opcode == Opcode::Plus || instruction.opcode == Opcode(ElementwiseOp::mul);
      if (commutes && same(operands[1], held)) std::swap(operands[0], operands[1]);
      const bool accumulates = instruction.form != Form::ByQuads;
      for (int i = 0; i < arity; ++i) {
        if (accumulates && i < 2 && same(operands[i], held) && held.source != Argument::Number) {
          instruction.sources[i] = Source::Accumulator;
        } else if (operands[i].source == Argument::Step) {
          steps_[operands[i].index].last_read = at;
        }
      }
      if (accumulates) held = result < 0 ? operands[0] : Argument{Argument::Step, result};
    }
  }

  void assign_cells() {
    for (int at = 0; at < arguments_.instructions; ++at) {
      Instruction& instruction = arguments_.code[at];
      const auto& [result, arity, operands] = drafts_[at];
      for (int i = 0; i < arity; ++i) {
        if (instruction.sources[i] != Source::Accumulator) place(instruction, i, operands[i]);
      }
      if (result >= 0 && (steps_[result].last_read >= 0 || instruction.form == Form::ByQuads)) {
        instruction.saved = steps_[result].cell = take_cells(steps_[result], at);
      }
    }
  }

  void place(Instruction& instruction, int i, Argument value) const {
    if (value.source == Argument::Number) {
      instruction.sources[i] = Source::Number;
      instruction.operands[i] = std::bit_cast<uint32_t>(float(program_.numbers[value.index]));
    } else if (value.source == Argument::Input) {
      instruction.sources[i] = staged_as(arguments_.tensors[value.index]);
      instruction.operands[i] = arguments_.tensors[value.index].cell;
    } else {
      instruction.sources[i] = is_single(value) ? Source::Single : Source::Floats;
      instruction.operands[i] = steps_[value.index].cell;
    }
  }

  // An instruction reads a quad before it writes that quad, so it may take its operand's cells.
  uint16_t take_cells(const Step& step, int at) {
    const int size = cells_of(step.is_single ? Source::Single : Source::Floats);
    Slot* slot = std::find_if(slots_, slots_ + slot_count_, [&](const Slot& candidate) {
      return candidate.size == size && candidate.busy_until <= at;
    });
    if (slot == slots_ + slot_count_) {
      slots_[slot_count_++] = {needs.cells, size, 0};
      needs.cells += size;
    }
    slot->busy_until = step.last_read;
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
