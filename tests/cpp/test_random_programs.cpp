// Random programs on random layouts, against the same steps taken one eager call at a time.
#include "calls.h"
#include "ops/invoke.h"
#include "ops/primitives.h"

namespace rt::testing {
namespace {

using ops::compute;
using Tensors = std::vector<Tensor>;

template <class T>
T any_of(std::initializer_list<T> choices) {
  return choices.begin()[random_below(choices.size())];
}

Layout any_layout() {
  return any_of({Contiguous, Contiguous, Transposed, Reversed, PaddedRows, Spaced});
}

// Its values are integers below 2^24, so every step is exact.
class RandomProgram {
 public:
  explicit RandomProgram(const Dims& shape) {
    for (int count = 1 + random_below(4); count > 0; --count) add_input(shape);
    for (int count = 1 + random_below(7); count > 0; --count) add_step(pick());
    add_step(values_[inputs_.size() - 1]);  // A program's inputs end at the last that it reads.
  }

  void check() const {
    Dims shape;
    for (const Tensor& input : inputs_) shape = broadcast_shapes(shape, input.shape());
    std::string text = text_ + " ->", described;
    for (const Tensor& input : inputs_) described += describe(input);
    std::vector<HeapTensor> outputs;
    std::vector<Values> wanted;
    for (int count = 1 + random_below(3); count > 0; --count) {
      const Value& value = values_[inputs_.size() + random_below(steps_)];
      Dims own = shape;
      if (value.tensor.size(-1) == 1 && random_below(2)) own.back() = 1;
      text += " " + value.name;
      outputs.emplace_back(own, any_of({Float32, Float32, Int32, Float64}), any_layout());
      wanted.push_back(values_of(value.tensor.expand(own)));
    }
    const Expected first{wanted[0], Values(wanted[0].size())};
    expect_output(text + " of " + described, outputs[0], first, [&] {
      run_into(outputs[0], "fused_rows",
               {inputs_, std::string_view(text), Tensors(outputs.begin() + 1, outputs.end())});
      for (size_t i = 1; i < outputs.size(); ++i) CHECK(values_of(outputs[i]) == wanted[i]);
    });
  }

 private:
  struct Value {
    std::string name;
    Tensor tensor;
  };

  // Some dimensions are missing, some have size 1, and some repeat one element.
  void add_input(const Dims& whole) {
    Dims shape = whole.slice(random_below(2) ? 0 : random_below(whole.size()), whole.size());
    for (int64_t& size : shape) size = random_below(4) ? size : 1;
    Dims stored = shape;
    for (int64_t& size : stored) size = random_below(6) ? size : 1;
    const DType dtype = any_of({Float32, Float32, Float32, DType::BFloat16, Int64, Bool});
    memory_.push_back(random_tensor(stored, dtype, any_layout(), 4, 1));
    inputs_.push_back(memory_.back().expand(shape));
    values_.push_back({message('x', values_.size()), ops::as_dtype(inputs_.back(), Float32)});
  }

  Value pick() const { return values_[random_below(values_.size())]; }

  void add_step(Value a) {
    const Value b = pick(), c = pick();
    const int64_t length = a.tensor.size(-1);
    const int choice = random_below(8);
    if (choice == 0) {
      const char* name = any_of({"amax", "amin", std::exchange(summed_, true) ? "amax" : "sum"});
      append(message(name, ' ', a.name), compute(name, {a.tensor, Dims{-1}, true}));
    } else if (choice == 1 && length % 2 == 0) {
      const Tensor second = compute("neg", {a.tensor.narrow(-1, length / 2, length / 2)});
      append("rotate_half " + a.name,
             compute("cat", {Tensors{second, a.tensor.narrow(-1, 0, length / 2)}, -1}));
    } else if (choice == 2) {
      append("to_bfloat16 " + a.name, compute("float", {compute("bfloat16", {a.tensor})}));
    } else if (choice == 3) {
      append(message("where ", a.name, ' ', b.name, ' ', c.name),
             compute("where", {compute("bool", {a.tensor}), b.tensor, c.tensor}));
    } else if (choice == 4) {
      append("clamp_min " + a.name + " -2", compute("clamp_min", {a.tensor, -2}));
    } else {
      append(message("sub ", a.name, ' ', b.name, " 1"), compute("sub", {a.tensor, b.tensor}));
    }
  }

  void append(const std::string& step, const Tensor& result) {
    text_ += (steps_ ? "; " : "") + step;
    values_.push_back({message('t', steps_++), result});
  }

  std::vector<HeapTensor> memory_;
  Tensors inputs_;
  std::vector<Value> values_;
  std::string text_;
  int steps_ = 0;
  bool summed_ = false;
};

TEST(random_programs_agree_with_eager_calls) {
  for (int trial = 0; trial < 300; ++trial) {
    Dims shape;
    for (int count = random_below(4); count > 0; --count) shape.push_back(any_of({1, 2, 3, 5}));
    if (shape.product() < 10) shape.push_back(any_of({1, 2, 9, 37}));
    shape.push_back(any_of({1, 2, 6, 16, 31, 34, 64, shape.product() < 10 ? 2100 : 48}));
    RandomProgram(shape).check();
  }
}

}  // namespace
}  // namespace rt::testing
