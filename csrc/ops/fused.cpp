// For graphs: programs over rows, and matmuls and convolutions with an epilogue.
#include "ops/epilogue.h"
#include "ops/images.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"
#include "ops/volumes.h"

namespace rt::ops {
namespace {

// Whether each step's result is one value for each row, as a bit.
uint64_t per_row_steps(const Program& program, std::span<const Tensor> inputs, int64_t cols) {
  uint64_t steps = 0;
  const auto per_row = [&](const Program::Argument& argument) {
    if (argument.source == Program::Argument::Step) return bool(steps >> argument.index & 1);
    if (argument.source == Program::Argument::Number) return true;
    return inputs[argument.index].rank() == 0 || inputs[argument.index].size(-1) == 1;
  };
  for (int i = 0; const Program::Step& step : program.steps) {
    const bool narrow = std::ranges::all_of(step.arguments, per_row);
    require(step.action != Program::Action::RotateHalf || (!narrow && cols % 2 == 0),
            "rotate_half needs rows of even length");
    steps |= uint64_t{narrow || step.reduces()} << i++;
  }
  return steps;
}

Result fused_rows(const Call& call) {
  const std::vector<Tensor>& inputs = call.get<std::vector<Tensor>>(0);
  const std::shared_ptr<const Program> program = Program::parse(call.get<std::string_view>(1));
  const auto* more = call.get_if<std::vector<Tensor>>(2);
  require(!inputs.empty() && std::ssize(inputs) == program->inputs &&
              program->outputs.size() == 1 + (more ? more->size() : 0),
          "the program has another number of inputs or outputs");

  Dims shape;
  DType compute = DType::Float32;
  const auto include = [&](const Tensor& tensor) {
    if (tensor.shape() != shape) shape = broadcast_shapes(shape, tensor.shape());
    if (tensor.dtype() == DType::Float64) compute = DType::Float64;
  };
  std::ranges::for_each(inputs, include);
  const int64_t cols = shape.empty() ? 1 : shape.back();
  const uint64_t per_row = per_row_steps(*program, inputs, cols);
  const auto shape_per_row = [&] {
    Dims narrow = shape;
    if (!narrow.empty()) narrow.back() = 1;
    return narrow;
  };

  std::vector<Tensor> several;
  Tensor out = call.destination;
  if (!out.defined()) {
    const bool narrow = per_row >> program->outputs[0] & 1;
    out = Tensor::empty(inputs[0].device(), narrow ? shape_per_row() : shape, compute);
  }
  if (more) (several = *more).insert(several.begin(), out);
  const std::span<const Tensor> outputs = more ? std::span(several) : std::span(&out, 1);
  std::ranges::for_each(outputs, include);
  for (size_t i = 0; i < outputs.size(); ++i) {
    require(outputs[i].shape() == shape ||
                (per_row >> program->outputs[i] & 1 && outputs[i].shape() == shape_per_row()),
            "an output has another shape than its value");
  }
  if (shape.empty()) shape = {1};
  require_supported(!program->spans_rows || shape.back() > 0, "the rows are empty");
  if (shape.product() > 0) launch(RowProgramTask{out, outputs, inputs, *program, shape, compute});
  return out;
}

Result fused_linear(const Call& call) {
  const Tensor& weight = call.tensor(1);
  require(weight.rank() == 2, "the weight is not a matrix");
  require_same_dtype({&call.tensor(0), &weight});
  return linear_with(call, weight.size(0), weight.size(1), {call, 2, 3, 4, 5, 6}, -1,
                     [&](const Tensor& out, const Tensor& a, const Epilogue& epilogue) {
                       launch(FusedMatmulTask{out, a, weight.transpose(0, 1), epilogue});
                     });
}

Result fused_conv2d(const Call& call) {
  const Tensor &input = call.tensor(0), &weight = call.tensor(1);
  require(input.rank() == 4 && weight.rank() == 4 && input.numel() > 0 && weight.numel() > 0,
          "the input or the weight is empty, or has the wrong rank");
  require_same_dtype({&input, &weight});
  const AxisPair stride = axis_pair(call.get<Dims>(6), 2, 1);
  const AxisPair padding = axis_pair(call.get<Dims>(7), 2, 0);
  const AxisPair dilation = axis_pair(call.get<Dims>(8), 2, 1);
  const int64_t groups = call.integer(9), filters = weight.size(0);
  require(groups > 0 && filters % groups == 0 && input.size(1) == weight.size(1) * groups,
          "the channels do not match");
  const Dims shape =
      convolved_shape(input, filters, {weight.size(2), weight.size(3)}, stride, padding, dilation);

  const Dims strides = format_strides(shape, suggested_format(input));
  Tensor out = graph_output(call, shape, strides, input.dtype());
  if (!strides_match(shape, out.strides(), format_strides(shape, suggested_format(out)))) {
    out = Tensor::empty(input.device(), shape, strides, input.dtype());  // Op::run copies it.
  }
  EpilogueArguments epilogue(call, 2, 3, 4, 5, 10);
  const Tensor dense_weight = as_contiguous(weight, suggested_format(weight));
  launch(
      FusedConvolutionTask{out,
                           {out, input, dense_weight, nullptr, stride, padding, dilation, groups},
                           epilogue.over(shape, shape)});
  return out;
}

}  // namespace

OpList fused_ops() {
  // clang-format off
  constexpr const char* kConvolution = "input: tensor, weight: tensor, bias: tensor|none = None, scale: tensor|none = None, residual: tensor|none = None, activation: str|none = None, stride: ints = 1, padding: ints = 0, dilation: ints = 1, groups: int = 1, inner_bias: tensor|none = None";
  return {
    {"fused_rows", kAnyDType, "inputs: tensors, program: str, more_outputs: tensors|none = None", fused_rows},
    {"fused_linear", kFloats, "input: tensor, weight: tensor, bias: tensor|none = None, scale: tensor|none = None, residual: tensor|none = None, activation: str|none = None, inner_bias: tensor|none = None", fused_linear},
    {"fused_conv2d", kFloats, kConvolution, fused_conv2d},
    {"fused_conv3d", kFloats, kConvolution, fused_conv3d},
  };
  // clang-format on
}

}  // namespace rt::ops
