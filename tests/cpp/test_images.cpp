// Convolution and pooling.
#include "tensors.h"

namespace rt::testing {
namespace {

struct Filter {
  AxisPair size, stride{1, 1}, padding{0, 0}, dilation{1, 1};
  int64_t extra_padding = 0;  // After the input, as "same" pads for an even size.

  int64_t positions(int axis, int64_t length) const {
    const int64_t padded = length + 2 * padding[axis] + extra_padding;
    return (padded - dilation[axis] * (size[axis] - 1) - 1) / stride[axis] + 1;
  }
  int64_t source(int axis, int64_t position, int64_t tap) const {
    return position * stride[axis] - padding[axis] + tap * dilation[axis];
  }
};

const Filter kFilters[] = {
    {{3, 3}, {1, 1}, {1, 1}}, {{3, 3}, {2, 2}, {1, 1}},
    {{1, 1}, {2, 2}},         {{2, 5}, {1, 3}, {0, 4}, {3, 2}},
    {{1, 1}, {1, 1}, {2, 1}}, {{2, 2}, {1, 1}, {0, 0}, {1, 1}, 1},
    {{4, 4}, {4, 4}},
};

void check_convolution(const Dims& shape, int64_t filters, int64_t groups, const Filter& filter,
                       DType dtype, Layout from, Layout to) {
  const int64_t depth = shape[1] / groups, height = shape[2], width = shape[3];
  const int64_t rows = filter.positions(0, height), cols = filter.positions(1, width);
  const auto [taps_down, taps_across] = filter.size;
  const HeapTensor input = random_tensor(shape, dtype, from),
                   bias = random_tensor({filters}, dtype);
  const HeapTensor weight = random_tensor({filters, depth, taps_down, taps_across}, dtype,
                                          random_below(2) ? to : Contiguous);
  const HeapTensor out({shape[0], filters, rows, cols}, dtype, to);
  const bool biased = random_below(4) > 0;

  const Values x = values_of(input), w = values_of(weight), b = values_of(bias);
  Expected expected;
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    const int64_t plane = i / (rows * cols), channel = plane % filters;
    const int64_t first_plane = plane / (filters / groups) * depth;
    double sum = biased ? b[channel] : 0, scale = std::fabs(sum);
    for (int64_t tap = 0; tap < taps_down * taps_across; ++tap) {
      const int64_t row = filter.source(0, i / cols % rows, tap / taps_across);
      const int64_t col = filter.source(1, i % cols, tap % taps_across);
      if (row < 0 || row >= height || col < 0 || col >= width) continue;
      for (int64_t d = 0; d < depth; ++d) {
        const double term = x[((first_plane + d) * height + row) * width + col] *
                            w[(channel * depth + d) * taps_down * taps_across + tap];
        sum += term;
        scale += std::fabs(term);
      }
    }
    expected.add(sum, scale);
  }
  expect_output(describe(input) + describe(weight),
                ConvolutionTask{out, input, weight, biased ? &bias : nullptr, filter.stride,
                                filter.padding, filter.dilation, groups},
                expected);
}

// Every filter in both layouts, and then the other dtypes and mixed layouts.
void check_every_filter(const Dims& shape, int64_t filters, int64_t groups) {
  for (const Filter& filter : kFilters) {
    for (Layout layout : {Contiguous, ChannelsLast}) {
      check_convolution(shape, filters, groups, filter, Float32, layout, layout);
    }
  }
  for (DType dtype : {Float64, DType::BFloat16, DType::Float16}) {
    check_convolution(shape, filters, groups, kFilters[0], dtype, PaddedRows, ChannelsLast);
    check_convolution(shape, filters, groups, kFilters[1], dtype, Spaced, Contiguous);
  }
}

TEST(convolution_of_single_pixels_as_a_matmul) {
  for (DType dtype : kFloatDTypes) {
    for (Layout from : {Contiguous, ChannelsLast, PaddedRows}) {
      for (Layout to : {Contiguous, ChannelsLast}) {
        check_convolution({2, 19, 5, 7}, 13, 1, {{1, 1}}, dtype, from, to);
        check_convolution({3, 19, 1, 1}, 13, 1, {{1, 1}}, dtype, from, to);
      }
    }
  }
}

TEST(convolution_with_many_filters_as_a_matmul) {
  check_every_filter({2, 3, 7, 11}, 13, 1);
  check_every_filter({1, 4, 5, 37}, 18, 2);
  check_convolution({1, 3, 35, 33}, 25, 1, kFilters[0], Float32, Contiguous, Contiguous);
  check_convolution({1, 241, 5, 7}, 9, 1, kFilters[0], Float32, ChannelsLast, ChannelsLast);
  check_convolution({2, 2, 1, 1201}, 9, 1, {{1, 10}, {1, 5}}, Float32, Contiguous, Contiguous);
  check_convolution({1, 2, 3, 3}, 201, 1, {{3, 3}}, Float32, Contiguous, Contiguous);
}

TEST(convolution_as_a_matmul_of_short_lines) {
  for (int64_t width = 3; width <= 11; ++width) {
    for (DType dtype : {Float32, Float64}) {
      check_convolution({1, 2, 23, width}, 9, 1, {{3, 3}}, dtype, Contiguous, Contiguous);
    }
  }
}

TEST(convolution_with_few_filters_directly) {
  check_every_filter({2, 3, 7, 11}, 5, 1);
  check_every_filter({1, 3, 5, 70}, 6, 3);
  check_convolution({1, 4, 67, 71}, 8, 2, kFilters[0], Float32, Contiguous, Contiguous);
  check_convolution({1, 1, 1, 9001}, 2, 1, {{1, 7}, {1, 2}, {0, 3}}, Float32, Contiguous,
                    Contiguous);
}

TEST(convolution_refuses_to_lay_out_an_image_that_is_nearly_all_padding) {
  const HeapTensor input = random_tensor({1, 1, 2, 2}, Float32);
  for (int64_t filters : {1, 16}) {
    const HeapTensor weight = random_tensor({filters, 1, 3, 3}, Float32);
    const HeapTensor out({1, filters, 2, 2}, Float32);
    for (int64_t reach : {100'000, (1 << 30) - 1}) {
      const AxisPair both{reach, reach};
      CHECK_THROWS(TorchIsFaster, "dilation",
                   launch(ConvolutionTask{out, input, weight, nullptr, {1, 1}, both, both, 1}));
    }
    check_convolution({1, 2, 5, 5}, filters, 1, {{3, 3}, {1, 1}, {72, 72}, {72, 72}}, Float32,
                      Contiguous, Contiguous);
  }
}

TEST(convolution_depthwise_refuses_a_band_that_is_nearly_all_padding) {
  const HeapTensor input = random_tensor({1, 16, 4, 4}, Float32), out({1, 16, 4, 4}, Float32);
  const HeapTensor weight = random_tensor({16, 1, 3, 3}, Float32);
  const AxisPair tall{1 << 29, 1};
  CHECK_THROWS(TorchIsFaster, "dilation",
               launch(ConvolutionTask{out, input, weight, nullptr, {1, 1}, tall, tall, 16}));
}

TEST(convolution_depthwise) {
  check_every_filter({1, 17, 45, 67}, 17, 17);
  check_every_filter({2, 3, 7, 11}, 3, 3);
  check_every_filter({1, 37, 5, 13}, 37, 37);
  for (Layout layout : {Contiguous, ChannelsLast}) {
    check_convolution({1, 80, 19, 21}, 80, 80, kFilters[0], Float32, layout, layout);
    check_convolution({1, 16, 2, 3}, 16, 16, {{7, 7}, {1, 1}, {3, 3}}, Float32, layout, layout);
  }
}

std::vector<PoolWindow> windows_of(const Filter& filter, int axis, int64_t length) {
  std::vector<PoolWindow> windows;
  for (int64_t position = 0; position < filter.positions(axis, length); ++position) {
    PoolWindow& window = windows.emplace_back(PoolWindow{0, 0, 1 + position % 3});
    for (int64_t tap = 0; tap < filter.size[axis]; ++tap) {
      const int64_t source = filter.source(axis, position, tap);
      if (source >= 0 && source < length && window.count++ == 0) window.first = source;
    }
  }
  return windows;
}

void check_pool(const Dims& shape, const Filter& filter, DType dtype, Layout layout) {
  const HeapTensor input = random_tensor(shape, dtype, layout);
  Values x = values_of(input);
  x[random_below(x.size())] = NAN;
  assign(input, x);
  const auto rows = windows_of(filter, 0, shape[2]), cols = windows_of(filter, 1, shape[3]);
  Expected maxima, averages;
  for (int64_t plane = 0; plane < shape[0] * shape[1]; ++plane) {
    for (const PoolWindow& down : rows) {
      for (const PoolWindow& across : cols) {
        double largest = -INFINITY, sum = 0;
        for (int64_t i = 0; i < down.count * across.count; ++i) {
          const int64_t row = down.first + i / across.count * filter.dilation[0];
          const int64_t col = across.first + i % across.count * filter.dilation[1];
          const double value = x[(plane * shape[2] + row) * shape[3] + col];
          if (std::isnan(value) || value > largest) largest = value;
          sum += value;
        }
        maxima.add(largest);
        const double divisor = down.divisor * across.divisor;
        averages.add(sum / divisor, down.count * across.count / divisor);
      }
    }
  }
  const HeapTensor out({shape[0], shape[1], std::ssize(rows), std::ssize(cols)}, dtype, layout);
  for (ReduceOp op : {ReduceOp::Max, ReduceOp::Sum}) {
    expect_output(describe(input), PoolTask{op, out, input, {rows, cols}, filter.dilation},
                  op == ReduceOp::Max ? maxima : averages);
  }
}

TEST(pool_takes_maxima_and_averages_of_windows) {
  const Filter kWindows[] = {
      {{2, 2}, {2, 2}}, {{3, 3}, {2, 1}, {1, 1}}, {{2, 3}, {1, 2}, {1, 1}, {2, 3}}, {{7, 11}}};
  for (Layout layout : {Contiguous, ChannelsLast}) {
    for (DType dtype : kFloatDTypes) {
      for (const Filter& window : kWindows) {
        for (int64_t channels : {1, 19}) check_pool({2, channels, 7, 11}, window, dtype, layout);
      }
    }
    check_pool({1, 32, 45, 47}, kWindows[1], Float32, layout);
  }
}

}  // namespace
}  // namespace rt::testing
