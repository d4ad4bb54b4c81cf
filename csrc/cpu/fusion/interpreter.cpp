#include "cpu/fusion/interpreter.h"

#include "cpu/kernels/fold.h"

namespace rt::cpu::RT_ISA {
namespace {

using Action = Program::Action;
using Argument = Program::Argument;

// A value that is one for each row is held as a whole vector for each, with a step of 0. Along the
// row it counts as one element.
template <class T>
[[gnu::flatten]] void run_along_rows(Action action, const Stream<T>* streams, int64_t rows,
                                     int64_t cols) {
  using V = Vec<T>;
  const int64_t count = streams[1].step == 0 ? 1 : cols;
  for (int64_t row = 0; row < rows; ++row) {
    T* const y = streams[0].data + row * streams[0].row_stride;
    const T* const x = streams[1].data + row * streams[1].row_stride;
    switch (action) {
      case Action::Max: V(fold_row<ReduceOp::Max>(x, count)).store(y); break;
      case Action::Min: V(fold_row<ReduceOp::Min>(x, count)).store(y); break;
      case Action::Sum:
      case Action::Mean:
        V(divided_sum(x, count, action == Action::Mean ? count : 1)).store(y);
        break;
      case Action::RotateHalf:
        if (count % V::kLanes) V(1).store(y + count / V::kLanes * V::kLanes);
        map_row(y, count / 2, [](V value) { return -value; }, x + count / 2);
        map_row(y + count / 2, count / 2, [](V value) { return value; }, x);
        break;
      default: {
        const auto [mean, scale] =
            row_statistics(x, count, action == Action::LayerNorm, *streams[2].data);
        for (int64_t i = 0; i < count; i += V::kLanes) {
          ((V::load(x + i) - mean) * scale).store(y + i);
        }
      }
    }
  }
}

template <class T>
void round_to(DType dtype, const Stream<T>* streams, int64_t rows, int64_t cols) {
  const Scratch<int16_t> halves(rows * cols);
  const Tile narrow{reinterpret_cast<std::byte*>(halves.data()), dtype, cols, 1};
  copy_tile(narrow, Tile::of(streams[1].data, streams[1].row_stride), rows, cols);
  copy_tile(Tile::of(streams[0].data, streams[0].row_stride), narrow, rows, cols);
}

}  // namespace

template <class T>
Interpreter<T>::Interpreter(const Program& program, int64_t capacity)
    : program_(program),
      capacity_(capacity),
      memory_((program.slots + program.inputs) * capacity + program.numbers.size() * kLanes) {
  T* next = numbers();
  for (double number : program.numbers) Vec<T>(number).store(std::exchange(next, next + kLanes));
}

template <class T>
Stream<T> Interpreter<T>::stage(const Tile& input, T* buffer) const {
  if (input.has_rows_of<T>() && cols_ == width_) return {input.as<T>(), input.row_stride, kLanes};
  // What repeats down the rows is staged once.
  const int64_t rows = input.row_stride == 0 ? 1 : rows_, next_row = input.row_stride != 0;
  if (input.col_stride == 0) {
    copy_tile(Tile::of(buffer, kLanes), input, rows, kLanes);
    return {buffer, next_row * kLanes, 0};
  }
  // Ones are a safe operand for the padding.
  for (int64_t row = 1; cols_ < width_ && row <= rows; ++row) {
    Vec<T>(1).store(buffer + row * width_ - kLanes);
  }
  copy_tile(Tile::of(buffer, width_), input, rows, cols_);
  return {buffer, next_row * width_, kLanes};
}

template <class T>
void Interpreter<T>::run(const Tile* tiles, int64_t rows, int64_t cols) {
  rows_ = rows, cols_ = cols, width_ = round_up(cols, kLanes);
  const Tile* const outputs = tiles + program_.inputs;
  const int output_count = program_.outputs.size();
  Stream<T> inputs[Program::kMaxInputs], results[Program::kMaxSteps];
  for (int i = 0; i < program_.inputs; ++i) inputs[i] = stage(tiles[i], slot(program_.slots + i));

  for (int index = 0; const Program::Step& step : program_.steps) {
    Stream<T> streams[1 + Program::kMaxArguments];
    bool wide = false;
    for (int i = 1; const Argument& argument : step.arguments) {
      streams[i] = argument.source == Argument::Number
                       ? Stream<T>{numbers() + argument.index * kLanes, 0, 0}
                       : (argument.source == Argument::Input ? inputs : results)[argument.index];
      wide |= streams[i++].step != 0 && !step.reduces();
    }
    const int64_t width = wide ? width_ : kLanes;
    streams[0] = {slot(step.slot), width, wide ? kLanes : 0};
    for (int i = 0; i < output_count && wide && cols == width; ++i) {
      if (program_.outputs[i] == index && outputs[i].has_rows_of<T>()) {
        streams[0] = {outputs[i].as<T>(), outputs[i].row_stride, kLanes};
      }
    }
    if (step.action == Action::Elementwise) {
      elementwise_loop<T>(step.op)(streams, rows, width / kLanes);
    } else if (step.spans_row()) {
      run_along_rows(step.action, streams, rows, cols);
    } else {
      round_to(step.action == Action::ToBFloat16 ? DType::BFloat16 : DType::Float16, streams, rows,
               width);
    }
    results[index++] = streams[0];
  }

  for (int i = 0; i < output_count; ++i) {
    const Stream<T>& result = results[program_.outputs[i]];
    if (result.data == outputs[i].as<T>()) continue;
    copy_tile(outputs[i], Tile::of(result.data, result.row_stride, result.step != 0), rows,
              outputs[i].col_stride == 0 ? 1 : cols);
  }
}

template class Interpreter<float>;
template class Interpreter<double>;

}  // namespace rt::cpu::RT_ISA
