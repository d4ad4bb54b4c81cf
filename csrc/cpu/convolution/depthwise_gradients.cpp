// A vector's worth of channels of one image is laid out channels-last in the cache, and each
// product of the forward pass is visited once, for both gradients. Nothing is padded.
#include "core/parallel.h"
#include "cpu/convolution/gradients.h"
#include "cpu/scratch.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

using V = Vec<float>;
constexpr int64_t kLanes = V::kLanes;

// The outputs of one line for which one tap falls inside the input.
struct Stretch {
  int64_t tap, output, input, count;
};

// Line by line, so that those which follow one another use the same memory.
std::vector<Stretch> find_stretches(const ConvolutionBackwardTask& task) {
  constexpr int64_t kLongest = 128;
  const int64_t depth = task.input.size(2), height = task.input.size(3), width = task.input.size(4);
  const AxisTriple outputs = extents_of(task.grad), taps = extents_of(task.weight);
  const auto source = [&](int axis, int64_t output, int64_t tap) {
    return output * task.stride[axis] + tap * task.dilation[axis] - task.padding[axis];
  };
  std::vector<Stretch> stretches;
  for_each_point({outputs[0], outputs[1], ceil_div(outputs[2], kLongest)}, [&](int64_t z, int64_t y,
                                                                               int64_t piece) {
    for_each_point(taps, [&](int64_t a, int64_t b, int64_t c) {
      const int64_t slice = source(0, z, a), line = source(1, y, b), origin = source(2, 0, c);
      if (slice < 0 || slice >= depth || line < 0 || line >= height) return;
      const int64_t first = std::max(piece * kLongest, ceil_div(-origin, task.stride[2]));
      const int64_t end =
          std::min({(piece + 1) * kLongest, outputs[2], ceil_div(width - origin, task.stride[2])});
      if (first >= end) return;
      stretches.push_back({(a * taps[1] + b) * taps[2] + c,
                           (z * outputs[1] + y) * outputs[2] + first,
                           (slice * height + line) * width + source(2, first, c), end - first});
    });
  });
  return stretches;
}

struct Block {
  const float *grad, *input, *weights;
  float *grad_input, *grad_weights;
};

template <bool ForInput, bool ForWeight>
void add_products(const Block& block, std::span<const Stretch> stretches, int64_t stride) {
  const int64_t step = stride * kLanes;
  for (const Stretch& stretch : stretches) {
    const V weight = V::load(block.weights + stretch.tap * kLanes);
    const float *grad = block.grad + stretch.output * kLanes, *const input = block.input;
    float* const grad_input = block.grad_input;
    int64_t at = stretch.input * kLanes, left = stretch.count;
    V even = 0, odd = 0;
    const auto add = [&](V& sum) __attribute__((always_inline)) {
      const V g = V::load(grad);
      if (ForWeight) sum = fma(g, V::load(input + at), sum);
      if (ForInput) fma(g, weight, V::load(grad_input + at)).store(grad_input + at);
      grad += kLanes, at += step;
    };
    for (; left >= 2; left -= 2) add(even), add(odd);
    if (left) add(even);
    float* const total = block.grad_weights + stretch.tap * kLanes;
    if (ForWeight) (V::load(total) + (even + odd)).store(total);
  }
}

}  // namespace

void depthwise_gradients(const ConvolutionBackwardTask& task) {
  const Tensor grad = *try_flattened(task.grad), input = *try_flattened(task.input);
  const Tensor weight = try_flattened(task.weight)->transpose(0, 1);
  const Tensor grad_input = task.grad_input ? *try_flattened(*task.grad_input) : Tensor();
  const int64_t images = grad.size(0), channels = grad.size(1), taps = weight.size(2);
  const int64_t inputs = input.size(2), outputs = grad.size(2), blocks = ceil_div(channels, kLanes);
  const std::vector<Stretch> stretches = find_stretches(task);
  const auto kernel = !task.grad_weight ? add_products<true, false>
                      : task.grad_input ? add_products<true, true>
                                        : add_products<false, true>;
  // Each image has sums of its own, so the result does not depend on the threads.
  const Tensor shares = Tensor::empty(
      grad.device(), {task.grad_weight ? images : 0, taps, blocks * kLanes}, DType::Float32);

  parallel_tasks(
      images * blocks, worker_count(grad.numel() * taps, kMatmulGrain / 2), [&](auto next) {
        const Scratch<float> g(outputs * kLanes), x(inputs * kLanes), dx(inputs * kLanes);
        const Scratch<float> w(taps * kLanes), dw(taps * kLanes);
        while (const auto job = next()) {
          const int64_t image = *job / blocks, channel = *job % blocks * kLanes;
          const int64_t lanes = std::min(kLanes, channels - channel);
          const auto stage = [&](const Scratch<float>& target, const Tensor& source,
                                 int64_t index) {
            if (lanes < kLanes) std::fill_n(target.data(), source.size(2) * kLanes, 0);
            copy_tile(Tile::of(target.data(), kLanes), pixels_of(source, index).at(0, channel),
                      source.size(2), lanes);
          };
          stage(g, grad, image), stage(w, weight, 0);
          if (task.grad_weight) stage(x, input, image), std::fill_n(dw.data(), taps * kLanes, 0);
          if (task.grad_input) std::fill_n(dx.data(), inputs * kLanes, 0);
          kernel({g.data(), x.data(), w.data(), dx.data(), dw.data()}, stretches, task.stride[2]);
          if (task.grad_input)
            copy_tile(pixels_of(grad_input, image).at(0, channel), Tile::of(dx.data(), kLanes),
                      inputs, lanes);
          if (task.grad_weight)
            copy_tile(Tile::matrix(shares, image * shares.stride(0) + channel),
                      Tile::of(dw.data(), kLanes), taps, kLanes);
        }
      });
  if (!task.grad_weight) return;
  const Tensor totals = Tensor::empty(grad.device(), {1, taps, blocks * kLanes}, DType::Float32);
  launch(ReduceTask{ReduceOp::Sum, DType::Float32, totals, shares});
  copy_tile(pixels_of(try_flattened(*task.grad_weight)->transpose(0, 1), 0), Tile::matrix(totals),
            taps, channels);
}

}  // namespace rt::cpu::RT_ISA
