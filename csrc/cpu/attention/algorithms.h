// The ways to run attention.
#pragma once

#include "cpu/kernels/tile.h"
#include "cpu/math/math.h"

namespace rt::cpu::RT_ISA {

// Two tiled products around a running softmax: the scores never exist as a whole.
template <class T>
void attend_in_tiles(const AttentionTask& task);

// For decoding, where reading the keys and values is the cost. Their features are contiguous.
template <class T>
void attend_with_few_queries(const AttentionTask& task);

// [positions][features] of one head.
inline Tile head_of(const Tensor& tensor, int64_t batch, int64_t head) {
  return Tile::matrix(tensor, batch * tensor.stride(0) + head * tensor.stride(1));
}

template <class T>
inline constexpr T kMasked = -std::numeric_limits<T>::infinity();

// What a mask that was converted to T adds to a score.
template <class T>
RT_INLINE Vec<T> mask_term(Vec<T> mask, bool boolean) {
  return boolean ? select(mask == 0, Vec<T>(kMasked<T>), Vec<T>(0)) : mask;
}

// exp(scale * (score - largest)). Subnormal weights, whose products are slow, become 0 as in
// torch's fused kernel. While every score is masked, `largest` is -infinity and they are 0.
template <class T>
RT_INLINE Vec<T> softmax_weight(Vec<T> score, Vec<T> largest, T scale = 1) {
  constexpr T kNegligible = std::numeric_limits<T>::min_exponent - 1;
  const Vec<T> top = select(largest == kMasked<T>, Vec<T>(0), largest);
  const Vec<T> power = (score - top) * (scale * std::numbers::log2e_v<T>);
  return math::zero_where(power < kNegligible, math::rough_exp2(max(Vec<T>(kNegligible), power)));
}

}  // namespace rt::cpu::RT_ISA
