#include "common/program.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <unordered_map>

#include "common/elementwise_rows.h"
#include "core/error.h"

namespace rt {
namespace {

using Action = Program::Action;
using Argument = Program::Argument;

struct Operation {
  std::string_view name;
  int arity;
  Action action;
  ElementwiseOp op = {};
};

constexpr Operation kOwnOperations[] = {
    // clang-format off
    {"to_bfloat16", 1, Action::ToBFloat16},
    {"to_float16", 1, Action::ToFloat16},
    {"sum", 1, Action::Sum},
    {"mean", 1, Action::Mean},
    {"amax", 1, Action::Max},
    {"amin", 1, Action::Min},
    {"layer_norm", 2, Action::LayerNorm},
    {"rms_norm", 2, Action::RmsNorm},
    {"rotate_half", 1, Action::RotateHalf},
    // clang-format on
};

Operation operation_named(std::string_view name) {
  for (const Operation& own : kOwnOperations) {
    if (own.name == name) return own;
  }
  for (const ElementwiseRow& row : kElementwiseRows) {
    if (row.name == name && computes_in(rule_of(row.op), DType::Float32)) {
      return {name, row.arity, Action::Elementwise, row.op};
    }
  }
  fail("a program has no step named '", name, "'");
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (end > 0) parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

double parse_number(std::string_view word) {
  if (word == "inf" || word == "-inf") return word == "inf" ? INFINITY : -INFINITY;
  if (word == "nan") return NAN;
  std::istringstream digits{std::string(word)};
  double number = 0;
  if (!(digits >> number) || !digits.eof()) fail("'", word, "' is not a value of the program");
  return number;
}

Argument parse_argument(std::string_view word, Program& program) {
  if (word[0] != 'x' && word[0] != 't') {
    program.numbers.push_back(parse_number(word));
    return {Argument::Number, int(program.numbers.size()) - 1};
  }
  const bool input = word[0] == 'x';
  const char* const end = word.data() + word.size();
  int index = -1;
  if (std::from_chars(word.data() + 1, end, index).ptr != end || index < 0 ||
      index >= (input ? Program::kMaxInputs : std::ssize(program.steps))) {
    fail("'", word, "' is neither one of ", Program::kMaxInputs, " inputs nor an earlier step");
  }
  if (input) program.inputs = std::max(program.inputs, index + 1);
  return {input ? Argument::Input : Argument::Step, index};
}

Program::Step parse_step(std::string_view text, Program& program) {
  const std::vector<std::string_view> words = split(text, ' ');
  require(!words.empty(), "a step of the program is empty");
  const Operation operation = operation_named(words[0]);
  if (std::ssize(words) != operation.arity + 1) {
    fail(words[0], " takes ", operation.arity, " arguments, not ", words.size() - 1);
  }
  Program::Step step{operation.action, operation.op, {}, 0};
  for (size_t i = 1; i < words.size(); ++i) {
    step.arguments.push_back(parse_argument(words[i], program));
  }
  require(!step.spans_row() || operation.arity == 1 || step.arguments[1].source == Argument::Number,
          "a norm's epsilon must be a number");
  return step;
}

// A step never shares a slot with its own arguments, and outputs keep theirs to the end.
void assign_slots(Program& program) {
  const int count = program.steps.size();
  std::vector<int> last_use(count), busy_until;
  for (int i = 0; i < count; ++i) {
    for (const Argument& argument : program.steps[i].arguments) {
      if (argument.source == Argument::Step) last_use[argument.index] = i;
    }
  }
  for (int output : program.outputs) last_use[output] = count;
  for (int i = 0; i < count; ++i) {
    const size_t slot =
        std::ranges::find_if(busy_until, [&](int last) { return last < i; }) - busy_until.begin();
    busy_until.resize(std::max(busy_until.size(), slot + 1));
    busy_until[slot] = last_use[i];
    program.steps[i].slot = slot;
  }
  program.slots = busy_until.size();
}

Program parse_program(std::string_view text) {
  Program program;
  const size_t arrow = text.find("->");
  for (std::string_view step : split(text.substr(0, arrow), ';')) {
    require(program.steps.size() < Program::kMaxSteps, "a program has more than 64 steps");
    program.steps.push_back(parse_step(step, program));
    program.spans_rows |= program.steps.back().spans_row();
  }
  require(!program.steps.empty(), "a program has no steps");
  for (std::string_view word : split(arrow == text.npos ? "" : text.substr(arrow + 2), ' ')) {
    require(word[0] == 't', "a program's outputs must be steps");
    program.outputs.push_back(parse_argument(word, program).index);
  }
  if (program.outputs.empty()) program.outputs.push_back(program.steps.size() - 1);
  require(program.outputs.size() <= Program::kMaxOutputs, "a program has more than 8 outputs");
  assign_slots(program);
  return program;
}

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};

}  // namespace

std::shared_ptr<const Program> Program::parse(std::string_view text) {
  constexpr size_t kMostRemembered = 1024;
  thread_local std::unordered_map<std::string, std::shared_ptr<const Program>, TextHash,
                                  std::equal_to<>>
      remembered;
  if (const auto found = remembered.find(text); found != remembered.end()) return found->second;
  if (remembered.size() == kMostRemembered) remembered.clear();
  return remembered.emplace(text, std::make_shared<Program>(parse_program(text))).first->second;
}

}  // namespace rt
