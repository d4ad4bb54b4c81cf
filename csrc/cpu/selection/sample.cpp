// torch divides every weight by an exponential draw, and takes the largest quotients. Here the
// twister runs in vectors, and a draw's leading bits show whether its logarithm is worth taking.
#include <cmath>

#include "cpu/kernels/kernels.h"
#include "cpu/selection/leaders.h"
#include "cpu/selection/word_stream.h"
#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

using Floats = Vec<float>;

constexpr int kLanes = Floats::kLanes, kWords = Twister::kWords;

float exponential(const uint32_t* pair) { return -std::log1p(-(draw_from(pair) * 0x1p-53)); }

// The exponential of a uniform u is at least u. So a weight of at most this, times the draw's high
// bits, cannot lead. The margin covers rounding, and tiny products would round too coarsely.
float least_weight_per_unit(const Leaders& leaders) {
  if (leaders.bar() == INT32_MAX) return -1;
  const float quotient = floats_of(leaders.bar(), -1)[0];
  return quotient > 0x1p-100f ? quotient * 0x0.ffp-21f : 0;
}

void offer_row(Leaders& leaders, const float* weights, int32_t length, WordStream& stream) {
  constexpr int kBlock = kWords / 2 / kLanes * kLanes;
  Floats least = least_weight_per_unit(leaders);
  for (int32_t first = 0; first < length; first += kBlock) {
    const int count = std::min(kBlock, length - first);
    const uint32_t* const words = stream.take(2 * count);
    const float* const x = weights + first;
    for (int i = 0; i < count; i += kLanes) {
      const Keys high = bit_cast<int32_t>(tempered(load_even(words + 2 * i)) & kHighBits);
      const Floats some =
          i + kLanes <= count ? Floats::load(x + i) : load_partial(x + i, count - i, 0);
      // A draw of zero makes even a weight of zero win, as NaN.
      uint32_t lanes = bits_of((some > least * convert<float>(high)) | (high == 0));
      if (!lanes) [[likely]] {
        continue;
      }
      for (; lanes; lanes &= lanes - 1) {
        const int at = i + std::countr_zero(lanes);
        if (at >= count) break;
        leaders.offer({key_of(x[at] / exponential(words + 2 * at), -1), first + at});
      }
      least = least_weight_per_unit(leaders);
    }
  }
}

bool is_distribution(const float* weights, int32_t length) {
  Floats largest = 0;
  Floats::Mask invalid = {};
  for (int32_t i = 0; i < length; i += kLanes) {
    const Floats x =
        i + kLanes <= length ? Floats::load(weights + i) : load_partial(weights + i, length - i, 0);
    invalid = invalid | !(x >= 0);
    largest = max(largest, x);
  }
  return !any(invalid | (largest == INFINITY)) && any(largest > 0);
}

}  // namespace

void VectorKernels::run(const SampleTask& task) const {
  const int64_t rows = task.weights.size(0), length = task.weights.size(1),
                count = task.out.size(1);
  require_worthwhile(count == 1 || Leaders::are_few(count, length), "many samples are drawn");
  const auto weights = task.weights.accessor<float, 2>();
  const auto out = task.out.accessor<int64_t, 2>();
  for (int64_t row = 0; row < rows; ++row) {
    require(is_distribution(&weights(row, 0), length), "the weights are not a distribution");
  }
  const std::lock_guard lock(*task.generator.mutex);
  WordStream stream(*task.generator.twister);
  for (int64_t row = 0; row < rows; ++row) {
    Leaders leaders(count);
    offer_row(leaders, &weights(row, 0), length, stream);
    const std::span drawn = leaders.finish();
    for (int64_t i = 0; i < count; ++i) out(row, i) = drawn[i].index;
  }
  stream.store(*task.generator.twister);
}

}  // namespace rt::cpu::RT_ISA
