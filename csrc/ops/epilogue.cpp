#include "ops/epilogue.h"

#include "ops/primitives.h"

namespace rt::ops {

Tensor graph_output(const Call& call, const Dims& shape, const Dims& strides, DType dtype,
                    int may_be_output) {
  const Tensor& out = call.destination;
  if (!out.defined()) return Tensor::empty(call.tensor(0).device(), shape, strides, dtype);
  require_supported(out.shape() == shape && out.dtype() == dtype,
                    "the output has another shape or dtype than the result");
  for (int i = 0; i < call.count; ++i) {
    // Op::run has refused every other overlap.
    const Tensor* input = call.get_if<Tensor>(i);
    require_supported(
        !input || i == may_be_output || input->bytes() != out.bytes() || out.numel() == 0,
        "the output overlaps an input");
  }
  return out;
}

EpilogueArguments::EpilogueArguments(const Call& call, int bias, int scale, int residual,
                                     int activation, int inner_bias)
    : bias_(bias < 0 ? nullptr : call.get_if<Tensor>(bias)),
      scale_(scale < 0 ? nullptr : call.get_if<Tensor>(scale)),
      inner_bias_(inner_bias < 0 ? nullptr : call.get_if<Tensor>(inner_bias)),
      residual_(call.get_or(residual, Tensor())) {
  require(scale_ || !inner_bias_, "an inner bias needs a scale");
  if (!call.has(activation)) return;
  activation_ = Program::parse(call.get<std::string_view>(activation));
  require(activation_->inputs == 1 && activation_->outputs.size() == 1 && !activation_->spans_rows,
          "an activation must be an elementwise program of x0, with one output");
}

Epilogue EpilogueArguments::over(const Dims& shape, const Dims& viewed) {
  for (const Tensor* vector : {bias_, scale_, inner_bias_}) {
    require(!vector || vector->shape() == Dims{viewed[1]},
            "the bias or the scale does not have one value for each channel");
  }
  if (residual_.defined()) residual_ = reshape(residual_.expand(shape), viewed);
  return {bias_, scale_, residual_.defined() ? &residual_ : nullptr, activation_.get(),
          inner_bias_};
}

Tensor linear_with(const Call& call, int64_t features, int64_t depth, EpilogueArguments epilogue,
                   int may_be_output, const Matmul& matmul) {
  const Tensor& input = call.tensor(0);
  require(input.rank() > 0 && input.size(-1) == depth, "the shapes cannot be multiplied");
  require_supported(depth > 0, "a fused matmul has no depth");
  Dims shape = input.shape();
  shape.back() = features;
  const Tensor out =
      graph_output(call, shape, contiguous_strides(shape), input.dtype(), may_be_output);
  const Dims matrix{input.numel() / depth, features};
  const std::optional<Tensor> in_place = out.try_view(matrix);
  const Tensor target = in_place ? *in_place : Tensor::empty(out.device(), matrix, out.dtype());
  matmul(target, reshape(input, {matrix[0], depth}), epilogue.over(shape, matrix));
  if (!in_place) launch(CopyTask{out, target.view(shape)});
  return out;
}

Dims convolved_shape(const Tensor& input, int64_t filters, AxisPair taps, AxisPair stride,
                     AxisPair padding, AxisPair dilation) {
  Dims shape{input.size(0), filters};
  for (int axis : {0, 1}) {
    const int64_t room =
        input.size(2 + axis) + 2 * padding[axis] - dilation[axis] * (taps[axis] - 1);
    require(room > 0, "the filter is larger than the input");
    shape.push_back(ceil_div(room, stride[axis]));
  }
  return shape;
}

}  // namespace rt::ops
