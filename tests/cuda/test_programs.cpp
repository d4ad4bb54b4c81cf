// Row programs, against the CPU's interpreter.
#include "common/elementwise_rows.h"
#include "common/fused_tasks.h"
#include "cpu_reference.h"

namespace rt::testing {
namespace {

using Tensors = std::vector<Tensor>;
using HeapTensors = std::vector<HeapTensor>;

template <class T>
T any_of(std::initializer_list<T> choices) {
  return choices.begin()[random_below(choices.size())];
}

// All the memory that it spans, gaps included.
Tensor spanned(const Tensor& tensor) {
  return tensor.as_strided({span_of(tensor.shape(), tensor.strides())}, {1});
}

void expect_program(const std::string& text, const Tensors& inputs, const Tensors& outputs,
                    double scale, int shift = 0) {
  const std::shared_ptr<const Program> program = Program::parse(text);
  std::string what = text + " of ";
  Dims shape;
  Tensors moved_inputs, moved_outputs;
  for (const Tensor& input : inputs) {
    shape = broadcast_shapes(shape, input.shape());
    what += describe(input);
    moved_inputs.push_back(to_gpu(input, shift));
  }
  for (const Tensor& output : outputs) {
    launch(CopyTask{spanned(output), 77.0});
    moved_outputs.push_back(to_gpu(output, shift));
  }
  launch(RowProgramTask{outputs[0], outputs, inputs, *program, shape, Float32});
  launch(RowProgramTask{moved_outputs[0], moved_outputs, moved_inputs, *program, shape, Float32});
  for (size_t i = 0; i < outputs.size(); ++i) {
    expect_same(message(what, "into ", describe(outputs[i])), spanned(outputs[i]),
                spanned(moved_outputs[i]), scale);
  }
}

// Its values are integers below 2^24, so every step is exact in any order.
class RandomProgram {
 public:
  // With `is_plain`, the tensors are such as move in packs.
  RandomProgram(const Dims& shape, bool is_plain) : shape_(shape), is_plain_(is_plain) {
    for (int count = 1 + random_below(4); count > 0; --count) add_input();
    for (int count = random_below(10); count > 0; --count) add_step(pick());
    add_step(values_[inputs_.size() - 1]);  // A program's inputs end at the last that it reads.
    add_step(pick());
  }

  void check() const {
    Dims shape;
    for (const Tensor& input : inputs_) shape = broadcast_shapes(shape, input.shape());
    std::string text = text_ + " ->";
    HeapTensors outputs;
    for (int count = 1 + random_below(3); count > 0; --count) {
      const Value& value =
          count == 1 ? values_.back() : values_[inputs_.size() + random_below(steps_)];
      Dims own = shape;
      if (value.is_single && random_below(2)) own.back() = 1;
      text += " " + value.name;
      // An integer cannot hold the infinity of a float16.
      const DType other = text_.find("to_float16") == text_.npos ? Int32 : Float32;
      outputs.emplace_back(own, any_dtype(other), any_layout());
    }
    expect_program(text, inputs_, {outputs.begin(), outputs.end()}, kExact,
                   is_plain_ ? any_of({0, 0, 0, 4}) : any_of({0, 1}));
  }

 private:
  struct Value {
    std::string name;
    bool is_single;
    double size;  // At least that of any element.
  };

  Layout any_layout() const {
    return is_plain_ ? Contiguous : any_of({Contiguous, Transposed, Reversed, PaddedRows, Spaced});
  }
  DType any_dtype(DType other) const {
    return any_of({Float32, DType::BFloat16, DType::BFloat16, DType::Float16, Bool,
                   is_plain_ ? DType::BFloat16 : other});
  }

  // Some dimensions are missing, some have size 1, and some repeat one element.
  void add_input() {
    Dims shape = shape_.slice(random_below(3) ? 0 : random_below(shape_.size()), shape_.size());
    for (int64_t& size : shape) size = random_below(5) ? size : 1;
    Dims stored = shape;
    for (int64_t& size : stored) size = random_below(8) ? size : 1;
    memory_.push_back(random_tensor(stored, any_dtype(any_of({Int64, UInt8})), any_layout(), 4, 1));
    inputs_.push_back(memory_.back().expand(shape));
    values_.push_back({message('x', values_.size()), shape.back() == 1, 4});
  }

  Value pick() const {
    return random_below(3) ? values_[random_below(values_.size())] : values_.back();
  }
  Value pick_or_number() const {
    return random_below(6) ? pick() : Value{any_of({"1", "-3"}), true, 3};
  }

  void add_step(Value a) {
    const Value b = pick_or_number(), c = pick_or_number();
    const auto add = [&](const char* name, std::initializer_list<Value> arguments, double size,
                         bool reduces = false) {
      if (size > 1 << 22) return false;
      bool is_single = true;
      text_ += message(steps_ ? "; " : "", name);
      for (const Value& argument : arguments) {
        text_ += " " + argument.name;
        is_single &= argument.is_single;
      }
      values_.push_back({message('t', steps_++), is_single || reduces, size});
      return true;
    };
    const Value one{"1", true, 1};
    const auto add_any = [&] {
      switch (random_below(12)) {
        case 0: return add(any_of({"amax", "amin"}), {a}, a.size, true);
        case 1: return add("sum", {a}, a.size * shape_[shape_.size() - 1], true);
        case 2:
          return !a.is_single && shape_[shape_.size() - 1] % 2 == 0 &&
                 add("rotate_half", {a}, a.size);
        case 3:
        case 4:
          return add(any_of({"to_bfloat16", "to_bfloat16", "to_float16"}), {a}, a.size * 1.01);
        case 5: return add("where", {a, b, c}, std::max(b.size, c.size));
        case 6: return add("mul", {a, b}, a.size * b.size);
        case 7: return add(any_of({"sub", "add"}), {a, b, c}, a.size + b.size * c.size);
        case 8: return add("addcmul", {a, b, c, one}, a.size + b.size * c.size);
        case 9: return add(any_of({"sign", "neg", "relu"}), {a}, a.size + 1);
        case 10: return add(any_of({"lt", "maximum"}), {a, b}, a.size + b.size);
        default: return add(any_of({"sub", "add"}), {a, b, one}, a.size + b.size);
      }
    };
    while (!add_any()) continue;
  }

  const Dims shape_;
  const bool is_plain_;
  HeapTensors memory_;
  Tensors inputs_;
  std::vector<Value> values_;
  std::string text_;
  int steps_ = 0;
};

TEST(random_programs_agree) {
  for (int trial = 0; trial < 400; ++trial) {
    const bool is_plain = trial % 2;
    Dims shape;
    for (int count = random_below(4); count > 0; --count) shape.push_back(any_of({1, 2, 3}));
    const int64_t longest = shape.product() < 4 ? any_of({1030, 1416}) : 80;
    shape.push_back(is_plain ? any_of<int64_t>({4, 8, 24, 64, 200, longest})
                             : any_of<int64_t>({1, 2, 6, 17, 34, 64, longest}));
    RandomProgram(shape, is_plain).check();
  }
}

TEST(programs_have_every_elementwise_operation) {
  for (const auto [op, name, signature, arity] : kElementwiseRows) {
    if (!computes_in(rule_of(op), Float32)) continue;
    // Whole rows, and then one value for each.
    for (const Dims& shape : {Dims{3, 80}, Dims{40, 1}}) {
      HeapTensors inputs;
      std::string text = name;
      for (int i = 0; i < arity; ++i) {
        inputs.push_back(awkward(shape, kGpuFloats[(i + 1) % 3]));
        text += message(" x", i);
      }
      const bool cancels = op == ElementwiseOp::gelu || op == ElementwiseOp::lgamma;
      expect_program(text + "; amax t0 -> t0", {inputs.begin(), inputs.end()},
                     {HeapTensor(shape, Float32)}, cancels ? 4 : 0);
    }
  }
}

// Rows for a part of a warp, a warp, some warps, a whole block, and several windows of a block.
TEST(programs_take_totals_of_rows_of_any_length) {
  for (const Dims& shape :
       {Dims{19, 10}, Dims{5, 512}, Dims{3, 768}, Dims{2, 2312}, Dims{1, 16384}, Dims{2, 17002}}) {
    const DType dtype = shape[1] % 4 ? Float32 : DType::BFloat16;
    const HeapTensor x = sixteenths(shape, dtype), y = sixteenths(shape, dtype);
    const HeapTensor weight = sixteenths({shape[1]}, dtype),
                     each = sixteenths({shape[0], 1}, dtype);
    const HeapTensor wide(shape, Float32), other(shape, Float32), narrow({shape[0], 1}, Float32);
    expect_program("add x0 x1 1; layer_norm t0 1e-5; scale_shift t1 x2 x2 -> t2 t0", {x, y, weight},
                   {wide, other}, 8);
    expect_program(
        "rms_norm x1 0.5; layer_norm x1 0.5; add t0 t1 1; rotate_half x0; rms_norm t3 1e-6; mean "
        "t4; add t4 t2 1 -> t6 t5",
        {x, each}, {wide, narrow}, 8);
    if (shape[1] != 16384) {
      expect_program("amax x0; sub x0 t0 1; exp t1; sum t2; div t2 t3", {x}, {wide}, 0);
    }
  }
}

// They have quicker formulas than the CPU's, which must hold far into both tails.
TEST(activations_hold_over_the_whole_range) {
  Values values{FLT_MAX, -FLT_MAX, 1e20, -1e20, 1e4, -1e4, 1e-30, -1e-30};
  for (int i = -1600; i < 1600; ++i) values.push_back(i / 16.0 + 0.01);
  const HeapTensor x({std::ssize(values)}, Float32), out(x.shape(), Float32);
  assign(x, values);
  for (const char* text : {"sigmoid x0", "silu x0"}) expect_program(text, {x}, {out}, 0);
  for (const char* text : {"gelu x0", "gelu_tanh x0"}) expect_program(text, {x}, {out}, 0.5);
}

// As graphs write them, with the steps that need no instruction, or share one.
TEST(the_formulas_of_models_round_where_they_should) {
  for (DType dtype : {DType::BFloat16, DType::Float16}) {
    const std::string round = message("; to_", name_of(dtype), " ");
    for (int64_t width : {64, 128}) {
      const HeapTensor stored = random_tensor({2, 5, 3, width}, dtype);
      const HeapTensor cos = random_tensor({5, width}, dtype),
                       sin = random_tensor({5, width}, dtype);
      const HeapTensor out({2, 3, 5, width}, dtype), wide(out.shape(), Float32);
      const Tensors inputs{stored.transpose(1, 2), cos, sin};
      const std::string rotary = "mul x0 x1" + round + "t0; rotate_half x0" + round +
                                 "t2; mul t3 x2" + round + "t4; add t1 t5 1" + round + "t6";
      expect_program(rotary, inputs, {out}, kExact);
      expect_program(rotary + " -> t7 t7", inputs, {out, wide}, kExact);
      expect_program(rotary + " -> t3 t4", inputs, {out, wide}, kExact);
      expect_program("mul x0 x1; rotate_half t0" + round + "t1; mul t2 x2; mul t3 1", inputs,
                     {wide}, kExact);
      expect_program("mul x0 x1; rotate_half x2; mul t1 t0", inputs, {wide}, kExact);
    }
  }
}

// It has an instruction of its own, which its near misses must not get.
TEST(softmax_is_known_only_when_it_is_whole) {
  const HeapTensor x = sixteenths({4, 72}, Float32), y = sixteenths({4, 1}, Float32);
  const HeapTensor out(x.shape(), Float32), other(x.shape(), Float32);
  Values values = values_of(x);
  std::fill_n(values.begin(), 80, -INFINITY);
  values[150] = NAN;
  assign(x, values);
  const std::string softmax = "add x0 x1 1; amax t0; sub t0 t1 1; exp t2; sum t3; div t3 t4";
  for (int step = 0; step <= 5; ++step) {
    expect_program(message(softmax, " -> t5 t", step), {x, y}, {out, other}, 0);
  }
  for (const char* text : {"amax x0; sub x0 t0 2; exp t1; sum t2; div t2 t3; mul t4 x1",
                           "amax x0; sub x1 t0 1; exp t1; sum t2; div t2 t3",
                           "amax x1; sub x1 t0 1; exp t1; sum t2; div t2 t3; mul t4 x0",
                           "amax x0; sub x0 t0 1; exp t1; sum t2; div t3 t2; mul t4 x1"}) {
    expect_program(text, {x, y}, {out}, 0);
  }
}

TEST(a_total_has_the_nan_of_any_thread) {
  const HeapTensor x = sixteenths({4, 1200}, Float32), out({4, 1}, Float32);
  Values values = values_of(x);
  for (int row = 0; row < 3; ++row) values[row * 1200 + row * 599] = NAN;
  assign(x, values);
  for (const char* text : {"amax x0", "amin x0", "sum x0"})
    expect_program(text, {x}, {out}, kExact);
}

TEST(programs_follow_eight_dimensions) {
  const Dims shape{2, 3, 2, 3, 2, 3, 2, 8};
  const HeapTensor x = sixteenths(shape, Float32),
                   y = sixteenths({2, 1, 2, 1, 2, 1, 2, 1}, Float32);
  const HeapTensor out(shape, Float32);
  expect_program("sub x0 x1 1", {x, y}, {out}, kExact);
  expect_program("sub x0 x1 1; rotate_half t0", {x, y}, {out}, kExact);
}

// It has the most inputs, steps and outputs, and holds so much that a block is a single warp.
TEST(the_largest_program_runs) {
  const Dims shape{2, 600};
  HeapTensors inputs, outputs;
  std::string text;
  for (int i = 0; i < 32; ++i) text += message("sub x", i % 16, " ", i, " 1; ");
  for (int i = 0; i < 31; ++i) text += message("add t", i, " t", 31 + i, " 1; ");
  text += "sum t62 ->";
  for (int i = 0; i < Program::kMaxInputs; ++i)
    inputs.push_back(random_tensor(shape, Float32, Contiguous, 4, 1));
  for (int i = 0; i < Program::kMaxOutputs; ++i) {
    outputs.emplace_back(shape, Float32);
    text += message(" t", 63 - 3 * i);
  }
  expect_program(text, {inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}, kExact);
}

}  // namespace
}  // namespace rt::testing
