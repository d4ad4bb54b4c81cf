// torch keeps an element if its 53-bit draw is below the probability. The leading bits nearly
// always settle that, so the draw's second word is seldom tempered.
#include <cmath>

#include "common/gradient_tasks.h"
#include "cpu/kernels/tile.h"
#include "cpu/selection/word_stream.h"
#include "cpu/simd/lane_bits.h"

namespace rt::cpu::RT_ISA {

void VectorKernels::run(const DropoutTask& task) const {
  using Integers = Vec<int32_t>;
  constexpr int kLanes = Integers::kLanes, kBlock = Twister::kWords / 2 / kLanes * kLanes;
  const uint64_t limit = std::ceil(task.probability * 0x1p53);
  const Integers high_limit = limit >> 32;
  const int64_t size = task.out.numel();

  const std::lock_guard lock(*task.generator.mutex);
  WordStream stream(*task.generator.twister);
  for (int64_t first = 0; first < size; first += kBlock) {
    const int count = std::min<int64_t>(kBlock, size - first);
    const uint32_t* const words = stream.take(2 * count);
    alignas(64) int32_t kept[kBlock];
    Integers::Mask is_close = {};
    for (int i = 0; i < count; i += kLanes) {
      const Integers high = bit_cast<int32_t>(tempered(load_even(words + 2 * i)) & kHighBits);
      select(high < high_limit, Integers(1), Integers(0)).store(kept + i);
      is_close = is_close | (high == high_limit);
    }
    if (any(is_close)) [[unlikely]] {
      for (int i = 0; i < count; ++i) kept[i] = draw_from(words + 2 * i) < limit;
    }
    copy_tile(Tile::of(task.out, first, 0, 1), Tile::of(kept), 1, count);
  }
  stream.store(*task.generator.twister);
}

}  // namespace rt::cpu::RT_ISA
