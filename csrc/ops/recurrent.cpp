// Recurrent networks, in inference. A layer projects the inputs of all steps in one matmul, which
// leaves each step a matmul with the hidden state and a few elementwise operations.
#include "common/fused_tasks.h"
#include "ops/invoke.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/wide_floats.h"

namespace rt::ops {
namespace {

using E = ElementwiseOp;

// The tensors of one step have a row for each sequence. A cell may overwrite the first two.
struct Step {
  Tensor from_input, from_hidden;  // The gates' two terms, with their biases.
  Tensor previous, next;           // Hidden states.
  Tensor memory;                   // An LSTM's cell state, updated in place.

  Tensor gate(const Tensor& gates, int first, int count = 1) const {
    return gates.narrow(1, first * next.size(1), count * next.size(1));
  }
};

struct Cell {
  int gates;
  void (*advance)(const Step&);
};

void update(const Tensor& tensor, E function) { apply_into(tensor, function, {tensor}); }

template <E Activation>
void advance_plain(const Step& step) {
  apply_into(step.next, E::add, {step.from_input, step.from_hidden, 1.0});
  update(step.next, Activation);
}

void advance_lstm(const Step& step) {
  const Tensor& gates = step.from_hidden;
  const Tensor candidate = step.gate(gates, 2), output = step.gate(gates, 3);
  apply_into(gates, E::add, {gates, step.from_input, 1.0});
  update(step.gate(gates, 0, 2), E::sigmoid);
  update(candidate, E::tanh);
  update(output, E::sigmoid);
  apply_into(candidate, E::mul, {candidate, step.gate(gates, 0)});
  apply_into(step.memory, E::scale_shift, {step.memory, step.gate(gates, 1), candidate});
  apply_into(candidate, E::tanh, {step.memory});
  apply_into(step.next, E::mul, {candidate, output});
}

void advance_gru(const Step& step) {
  const Tensor& gates = step.from_hidden;
  const Tensor reset_and_keep = step.gate(gates, 0, 2), candidate = step.gate(gates, 2);
  apply_into(reset_and_keep, E::add, {reset_and_keep, step.gate(step.from_input, 0, 2), 1.0});
  update(reset_and_keep, E::sigmoid);
  apply_into(candidate, E::scale_shift,
             {candidate, step.gate(gates, 0), step.gate(step.from_input, 2)});
  update(candidate, E::tanh);
  apply_into(step.next, E::lerp, {candidate, step.previous, step.gate(gates, 1)});
}

// A weight [outputs, inputs] and its bias, which may be null.
class Projection {
 public:
  Projection(const Tensor& weight, const Tensor* bias, const Dims& shape, DType dtype)
      : weight_(weight), bias_(bias) {
    require(weight.shape() == shape && (!bias || bias->shape() == Dims{shape[0]}),
            "a parameter has the wrong shape");
    require(weight.dtype() == dtype && (!bias || bias->dtype() == dtype), "the dtypes differ");
  }

  // Worth it for many matmuls of a few rows. One row reads a weight as fast where it lies.
  void prepare_for(int64_t matmuls, int64_t rows) {
    if (matmuls >= 16 && rows > 2 && weight_.dtype() == DType::Float32)
      packed_ = compute("pack_linear", {weight_});
  }

  void operator()(const Tensor& out, const Tensor& input) const {
    if (packed_.defined())
      return launch(PackedMatmulTask{out, input, packed_, {bias_, nullptr, nullptr, nullptr}});
    launch(MatmulTask{out, input, weight_.transpose(0, 1), bias_});
  }

 private:
  const Tensor& weight_;
  const Tensor* bias_;
  Tensor packed_;
};

// One direction of one layer, over [steps, batch, features] tensors; the input is contiguous.
// `hidden` and `memory` come in as the first states and leave as the last.
void sweep(const Cell& cell, const Tensor& out, const Tensor& input, const Tensor& hidden,
           const Tensor& memory, std::span<const Tensor> parameters, bool backwards) {
  const int64_t steps = out.size(0), batch = out.size(1), width = cell.gates * out.size(2);
  const auto projection = [&](size_t index, int64_t depth) {
    const Tensor* bias = parameters.size() > 2 ? &parameters[2 + index] : nullptr;
    return Projection(parameters[index], bias, {width, depth}, out.dtype());
  };
  const Tensor from_inputs = Tensor::empty(out.device(), {steps * batch, width}, out.dtype());
  projection(0, input.size(2))(from_inputs, input.view({steps * batch, input.size(2)}));
  Projection recur = projection(1, out.size(2));
  recur.prepare_for(steps, batch);

  Step step{{}, Tensor::empty(out.device(), {batch, width}, out.dtype()), {}, hidden, memory};
  for (int64_t done = 0; done < steps; ++done) {
    const int64_t time = backwards ? steps - 1 - done : done;
    step.from_input = from_inputs.narrow(0, time * batch, batch);
    step.previous = std::exchange(step.next, out.select(0, time));
    recur(step.from_hidden, step.previous);
    cell.advance(step);
  }
  launch(CopyTask{hidden, step.next});
}

// Gives the output, and the last of each state.
std::vector<Tensor> run_network(const Call& call, const Cell& cell, std::vector<Tensor> states) {
  const auto& parameters = call.get<std::vector<Tensor>>(2);
  const int64_t per_sweep = call.flag(3) ? 4 : 2, layers = call.integer(4);
  const int64_t directions = call.flag(7) ? 2 : 1;
  const bool batch_first = call.flag(8);
  Tensor input = call.tensor(0);
  require_supported(call.real(5) == 0 || !call.flag(6), "random numbers come from torch");
  require_supported(input.rank() == 3 && input.numel() > 0,
                    "the input is empty, or has the wrong rank");
  require_supported(layers > 0 && layers <= std::ssize(parameters) &&
                        std::ssize(parameters) == layers * directions * per_sweep,
                    "the parameters are not those of a network without projections");
  input = as_contiguous(batch_first ? input.transpose(0, 1) : input);
  const int64_t steps = input.size(0), batch = input.size(1), size = states[0].size(-1);
  for (Tensor& state : states) {
    require(size > 0 && state.shape() == Dims{layers * directions, batch, size},
            "a state has the wrong shape");
    require_same_dtype({&input, &state});
    state = copy_of(state, contiguous_strides(state.shape()), state.dtype());
  }

  for (int64_t layer = 0; layer < layers; ++layer) {
    const Tensor out =
        Tensor::empty(input.device(), {steps, batch, directions * size}, input.dtype());
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction;
      sweep(cell, out.narrow(2, direction * size, size), input, states.front().select(0, index),
            states.back().select(0, index),
            std::span(parameters).subspan(index * per_sweep, per_sweep), direction == 1);
    }
    input = out;
  }
  states.insert(states.begin(), batch_first ? input.transpose(0, 1) : input);
  return states;
}

template <int Gates, void (*Advance)(const Step&)>
Result with_one_state(const Call& call) {
  return run_network(call, {Gates, Advance}, {call.tensor(1)});
}

Result lstm(const Call& call) {
  const auto& states = call.get<std::vector<Tensor>>(1);
  require(states.size() == 2, "an LSTM has two states");
  return run_network(call, {4, advance_lstm}, states);
}

}  // namespace

OpList recurrent_ops() {
  // clang-format off
  constexpr const char* kOneState = "input: tensor, hx: tensor, params: tensors, has_biases: bool, num_layers: int, dropout: number, train: bool, bidirectional: bool, batch_first: bool";
  constexpr const char* kTwoStates = "input: tensor, hx: tensors, params: tensors, has_biases: bool, num_layers: int, dropout: number, train: bool, bidirectional: bool, batch_first: bool";
  // clang-format on
  return {
      {"rnn_tanh", kWideFloats, kOneState, with_one_state<1, advance_plain<E::tanh>>},
      {"rnn_relu", kWideFloats, kOneState, with_one_state<1, advance_plain<E::relu>>},
      {"gru", kWideFloats, kOneState, with_one_state<3, advance_gru>},
      {"lstm", kWideFloats, kTwoStates, lstm},
  };
}

}  // namespace rt::ops
