// Products and convolutions with an epilogue, on weights in place and on packed ones.
#include "calls.h"
#include "ops/invoke.h"

namespace rt::testing {
namespace {

using ops::Value;

enum class Weights { InPlace, Packed };

struct Activation {
  const char* program;
  double (*function)(double);
};
const Activation kActivations[] = {
    {nullptr, [](double x) { return x; }},
    {"relu x0", [](double x) { return std::max(x, 0.0); }},
    {"clamp x0 -0.5 2", [](double x) { return std::clamp(x, -0.5, 2.0); }},
    {"sigmoid x0; mul t0 x0", [](double x) { return x / (1 + std::exp(-x)); }},
};

HeapTensor random_vector(int64_t size, DType dtype) {
  return random_tensor({size}, dtype, random_below(3) ? Contiguous : Spaced);
}

// An epilogue with parts chosen at random, and what it makes of each sum.
class RandomEpilogue {
 public:
  RandomEpilogue(const Tensor& out, Weights weights, std::span<const Layout> layouts)
      : out_(out),
        bias_(random_vector(out.size(1), out.dtype())),
        scale_(random_vector(out.size(1), widened(out.dtype()))),
        inner_bias_(random_vector(out.size(1), out.dtype())),
        residual_(random_tensor(out.shape(), out.dtype(), layouts[random_below(layouts.size())])),
        activation_(kActivations[random_below(std::size(kActivations))]),
        over_residual_(weights == Weights::Packed && random_below(2)) {
    if (random_below(4)) bias = bias_;
    if (weights == Weights::InPlace && random_below(2)) scale = scale_;
    if (scale.index() && random_below(2)) inner_bias = inner_bias_;
    if (random_below(2)) residual = over_residual_ ? out : Tensor(residual_);
    if (activation_.program) activation = std::string_view(activation_.program);
  }

  // `sums` has no epilogue yet. `run` makes the call, with the members below.
  void check(const std::string& inputs, const Expected& sums,
             const std::function<void()>& run) const {
    const auto values = [](const Value& part, size_t count, double otherwise) {
      return part.index() ? values_of(std::get<Tensor>(part)) : Values(count, otherwise);
    };
    const int64_t channels = out_.size(1), positions = out_.numel() / out_.size(0) / channels;
    const Values biases = values(bias, channels, 0), scales = values(scale, channels, 1);
    const Values inner = values(inner_bias, channels, 0);
    const Values added = residual.index() ? values_of(residual_) : Values(out_.numel());
    // A half type is rounded after each part, as torch would round it.
    const double roundings = is_half(out_.dtype()) ? 1 << 15 : 2;
    Expected expected;
    for (size_t i = 0; i < added.size(); ++i) {
      const int64_t channel = i / positions % channels;
      const double scaled = (sums.values[i] + inner[channel]) * scales[channel];
      expected.add(activation_.function(scaled + biases[channel] + added[i]),
                   roundings * (sums.scales[i] + 2 + std::fabs(inner[channel])));
    }
    const std::string parts =
        message("bias ", bias.index(), ", scale ", scale.index(), ", residual ", residual.index(),
                ", activation ", &activation_ - kActivations);
    expect_output(inputs + parts, out_, expected, [&] {
      if (over_residual_) launch(CopyTask{out_, residual_});
      run();
    });
  }

  Value bias, scale, residual, activation, inner_bias;

 private:
  const Tensor out_;
  const HeapTensor bias_, scale_, inner_bias_, residual_;
  const Activation& activation_;
  const bool over_residual_;
};

// Unchecked by the sanitizers, which would make this most of the tests' time.
[[gnu::no_sanitize("address", "undefined")]] void add_terms(double& sum, double& scale,
                                                            const double* a, const double* b,
                                                            int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i], scale += __builtin_fabs(a[i] * b[i]);
}

void check_linear(Weights weights, int64_t rows, int64_t depth, int64_t cols,
                  DType dtype = Float32) {
  static constexpr Layout kLayouts[] = {Contiguous, Contiguous, PaddedRows, Transposed, Spaced};
  const auto any_layout = [] { return kLayouts[random_below(std::size(kLayouts))]; };
  const HeapTensor x = random_tensor({rows, depth}, dtype, any_layout());
  const HeapTensor w = random_tensor({cols, depth}, dtype, any_layout());
  const HeapTensor out({rows, cols}, dtype, any_layout());
  const Values left = values_of(x), right = values_of(w);
  Expected sums;
  for (int64_t i = 0; i < rows * cols; ++i) {
    sums.add(0);
    add_terms(sums.values[i], sums.scales[i], &left[i / cols * depth], &right[i % cols * depth],
              depth);
  }
  const RandomEpilogue e(out, weights, kLayouts);
  const Tensor packed = weights == Weights::Packed ? ops::compute("pack_linear", {w}) : Tensor();
  e.check(describe(x) + describe(w), sums, [&] {
    if (weights == Weights::Packed) {
      run_into(out, "packed_linear", {x, packed, Scalar(cols), e.bias, e.residual, e.activation});
    } else {
      run_into(out, "fused_linear",
               {x, w, e.bias, e.scale, e.residual, e.activation, e.inner_bias});
    }
  });
}

struct Convolution {
  Dims input;
  int64_t filters;
  Dims taps{3, 3}, stride{1, 1}, padding{1, 1}, dilation{1, 1};
  int64_t groups = 1;
  int64_t points = 0;  // Of Winograd's transform, if packing should choose it.
  double outlier = 0;  // What a few of the input's elements are, unless it is 0.
};

Expected convolve(const Convolution& c, const Tensor& input, const Tensor& weight,
                  const Dims& out) {
  const Values x = values_of(input.permute({0, 2, 3, 1})),
               w = values_of(weight.permute({0, 2, 3, 1}));
  const int64_t depth = weight.size(1), taps = c.taps.product();
  Expected sums;
  for (int64_t i = 0; i < out.product(); ++i) {
    const int64_t plane = i / out[3] / out[2], filter = plane % c.filters;
    sums.add(0);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t y =
          i / out[3] % out[2] * c.stride[0] - c.padding[0] + tap / c.taps[1] * c.dilation[0];
      const int64_t col = i % out[3] * c.stride[1] - c.padding[1] + tap % c.taps[1] * c.dilation[1];
      if (y < 0 || y >= c.input[2] || col < 0 || col >= c.input[3]) continue;
      const int64_t pixel = (plane / c.filters * c.input[2] + y) * c.input[3] + col;
      add_terms(sums.values[i], sums.scales[i],
                &x[pixel * c.input[1] + filter / (c.filters / c.groups) * depth],
                &w[(filter * taps + tap) * depth], depth);
    }
    // Winograd's error comes from the whole square, even where a result has few terms of its own.
    if (c.points) sums.scales[i] = std::max(sums.scales[i], taps * depth / 4.0);
  }
  return sums;
}

void check_convolution(Weights weights, const Convolution& c, Layout layout,
                       DType dtype = Float32) {
  const Layout layouts[] = {layout, layout, Contiguous, ChannelsLast, PaddedRows};
  const auto any_layout = [&] { return layouts[random_below(std::size(layouts))]; };
  Dims shape{c.input[0], c.filters};
  for (int axis : {0, 1}) {
    const int64_t reach = c.dilation[axis] * (c.taps[axis] - 1);
    shape.push_back((c.input[2 + axis] + 2 * c.padding[axis] - reach - 1) / c.stride[axis] + 1);
  }
  const HeapTensor x = random_tensor(c.input, dtype, any_layout()), out(shape, dtype, layout);
  const HeapTensor w =
      random_tensor({c.filters, c.input[1] / c.groups, c.taps[0], c.taps[1]}, dtype, any_layout());
  if (c.outlier != 0) {
    Values values = values_of(x);
    for (int count = 0; count < 5; ++count) values[random_below(values.size())] = c.outlier;
    assign(x, values);
  }
  Tensor packed;
  if (weights == Weights::Packed) {
    packed = ops::compute("pack_conv2d", {w, shape, c.stride, c.dilation, Scalar(c.groups)});
    CHECK((packed.rank() == 4 ? packed.size(0) - 9 : 0) == c.points);
  }
  const RandomEpilogue e(out, weights, layouts);
  e.check(describe(x) + describe(w), convolve(c, x, w, shape), [&] {
    if (weights == Weights::Packed) {
      run_into(out, "packed_conv2d",
               {x, packed, Scalar(c.filters), e.bias, e.residual, e.activation, c.stride, c.padding,
                c.dilation});
    } else {
      run_into(out, "fused_conv2d",
               {x, w, e.bias, e.scale, e.residual, e.activation, c.stride, c.padding, c.dilation,
                Scalar(c.groups), e.inner_bias});
    }
  });
}

const Convolution kConvolutions[] = {
    {{2, 3, 7, 11}, 13},
    {{2, 3, 7, 11}, 5},
    {{1, 3, 21, 23}, 32, {7, 7}, {2, 2}, {3, 3}},
    {{1, 19, 5, 7}, 21, {1, 1}, {1, 1}, {0, 0}},
    {{3, 19, 5, 1}, 80, {1, 1}, {1, 1}, {0, 0}},
    {{3, 19, 1, 1}, 1, {1, 1}, {1, 1}, {0, 0}},
    {{2, 16, 9, 8}, 16, {1, 1}, {2, 2}, {0, 0}},
    {{2, 6, 9, 13}, 33, {2, 5}, {1, 3}, {0, 4}, {3, 2}, 3},
    {{2, 19, 5, 13}, 19, {3, 3}, {1, 1}, {1, 1}, {1, 1}, 19},
    {{1, 300, 4, 5}, 17, {3, 3}, {2, 1}},
};

TEST(fused_linear_in_every_engine) {
  for (int repeat = 0; repeat < 3; ++repeat) {
    for (DType dtype : kFloatDTypes) {
      check_linear(Weights::InPlace, 1, 1, 1, dtype);
      check_linear(Weights::InPlace, 3, 33, 67, dtype);
      check_linear(Weights::InPlace, 37, 19, 2, dtype);
      check_linear(Weights::InPlace, 13, 21, 48, dtype);
    }
    check_linear(Weights::InPlace, 211, 9, 75);
  }
  check_linear(Weights::InPlace, 2, 17001, 3);
  check_linear(Weights::InPlace, 7, 5, 4501);
}

TEST(fused_convolution_in_every_engine) {
  for (const Convolution& convolution : kConvolutions) {
    for (Layout layout : {Contiguous, ChannelsLast}) {
      for (DType dtype : {Float32, Float32, kFloatDTypes[1 + random_below(3)]}) {
        check_convolution(Weights::InPlace, convolution, layout, dtype);
      }
    }
  }
  check_convolution(Weights::InPlace, kConvolutions[0], PaddedRows);
  // Patches that 16 workers pack ahead, and filters that go without packing on a large image.
  check_convolution(Weights::InPlace, {{1, 131, 3, 7}, 203}, Contiguous);
  check_convolution(Weights::InPlace, {{1, 15, 17, 33}, 12}, Contiguous);
}

TEST(filters_packed_during_the_call) {
  check_convolution(Weights::InPlace, {{1, 19, 9, 8}, 150, {1, 1}, {1, 1}, {0, 0}}, ChannelsLast);
  check_convolution(Weights::InPlace, {{2, 6, 9, 8}, 42, {3, 3}, {1, 1}, {1, 1}, {1, 1}, 2},
                    ChannelsLast);
  for (Layout layout : {ChannelsLast, Contiguous}) {
    check_convolution(Weights::InPlace, {.input = {1, 80, 6, 6}, .filters = 80, .points = 16},
                      layout);
    check_convolution(Weights::InPlace,
                      {.input = {1, 48, 11, 12}, .filters = 80, .points = 36, .outlier = NAN},
                      layout);
  }
}

TEST(packed_linear_in_every_tile_and_across_blocks) {
  for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 16}) {
    for (int64_t cols : {1, 4, 8, 16, 28, 48, 64, 85})
      check_linear(Weights::Packed, rows, 1 + random_below(20), cols);
  }
  for (int repeat = 0; repeat < 3; ++repeat) {
    check_linear(Weights::Packed, 9, 1601, 35);
    check_linear(Weights::Packed, 401, 11, 40);
    check_linear(Weights::Packed, 14, 7, 1100);
  }
}

TEST(packed_convolution_of_patches) {
  for (const Convolution& convolution : kConvolutions) {
    for (Layout layout : {ChannelsLast, ChannelsLast, Contiguous, Spaced}) {
      check_convolution(Weights::Packed, convolution, layout);
    }
  }
}

TEST(convolutions_of_random_geometry) {
  const auto pair = [](int64_t least, int64_t most) {
    return Dims{least + random_below(most - least + 1), least + random_below(most - least + 1)};
  };
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t groups = 1 + random_below(3);
    Convolution c{{1 + random_below(2), groups * (1 + random_below(5))},
                  groups * (1 + random_below(20)),
                  pair(1, 4),
                  pair(1, 3),
                  pair(0, 4),
                  pair(1, 3),
                  groups};
    for (int axis : {0, 1}) {
      const int64_t least = c.dilation[axis] * (c.taps[axis] - 1) + 1 - 2 * c.padding[axis];
      c.input.push_back(std::max<int64_t>(least, 1) + random_below(2) * random_below(9));
    }
    check_convolution(trial % 2 ? Weights::Packed : Weights::InPlace, c,
                      random_below(2) ? ChannelsLast : Contiguous);
  }
}

TEST(packed_convolution_by_winograd) {
  for (Layout layout : {ChannelsLast, ChannelsLast, ChannelsLast, Contiguous}) {
    check_convolution(Weights::Packed, {.input = {1, 64, 7, 7}, .filters = 48, .points = 16},
                      layout);
    check_convolution(Weights::Packed,
                      {.input = {2, 16, 13, 10}, .filters = 32, .padding = {0, 3}, .points = 36},
                      layout);
  }
  check_convolution(Weights::Packed, {.input = {3, 32, 22, 31}, .filters = 16, .points = 36},
                    ChannelsLast);
}

TEST(winograd_keeps_an_outlier_within_its_windows) {
  for (double outlier : {double(NAN), -1e6, 1e30}) {
    check_convolution(Weights::Packed,
                      {.input = {1, 64, 7, 7}, .filters = 48, .points = 16, .outlier = outlier},
                      ChannelsLast);
    check_convolution(Weights::Packed,
                      {.input = {3, 16, 21, 18},
                       .filters = 32,
                       .padding = {0, 2},
                       .points = 36,
                       .outlier = outlier},
                      ChannelsLast);
  }
}

TEST(epilogue_errors_name_the_cause) {
  const HeapTensor x = random_tensor({4, 4}, Float32), w = random_tensor({4, 4}, Float32);
  const Tensor packed = ops::compute("pack_linear", {w});
  CHECK_THROWS(InvalidArgument, "not packed for",
               ops::compute("packed_linear", {x, packed, Scalar(17)}));
  CHECK_THROWS(InvalidArgument, "not a packed matrix",
               ops::compute("packed_linear", {x, w, Scalar(4)}));
  CHECK_THROWS(InvalidArgument, "cannot be multiplied",
               ops::compute("packed_linear", {x.narrow(1, 0, 3), packed, Scalar(4)}));
  CHECK_THROWS(InvalidArgument, "each channel", ops::compute("fused_linear", {x, w, x}));
  CHECK_THROWS(InvalidArgument, "elementwise program",
               ops::compute("fused_linear", {x, w}, {{"activation", std::string_view("sum x0")}}));
  CHECK_THROWS(Unsupported, "overlaps",
               run_into(x, "packed_linear", {x, packed, Scalar(4), {}, {}, {}}));
  CHECK_THROWS(Unsupported, "overlaps", run_into(x, "fused_linear", {w, w, {}, {}, x, {}, {}}));
  const HeapTensor image = random_tensor({1, 32, 16, 16}, Float32);
  const Tensor points =
      ops::compute("pack_conv2d", {random_tensor({32, 32, 3, 3}, Float32), image.shape()});
  CHECK_THROWS(InvalidArgument, "another convolution",
               ops::compute("packed_conv2d", {image, points, Scalar(32)}, {{"stride", Dims{2}}}));
}

}  // namespace
}  // namespace rt::testing
