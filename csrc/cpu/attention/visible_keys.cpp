#include "cpu/attention/visible_keys.h"

#include "cpu/simd/memory.h"

namespace rt::cpu::RT_ISA {
namespace {

// Only a score near overflow could make up for the gap between these two. A mask of -1e4 or -1e9
// hides nothing for certain.
constexpr float kHidden = std::numeric_limits<float>::lowest() / 2, kVisible = kHidden / 2;

// Without a branch, for the compiler to vectorize.
template <class S>
RT_INLINE bool all_hidden(const S* mask, int64_t count) {
  if constexpr (std::is_same_v<S, uint8_t>) {
    uint8_t seen = 0;
    for (int64_t i = 0; i < count; ++i) seen |= mask[i];
    return !seen;
  } else {
    int seen = 0;
    for (int64_t i = 0; i < count; ++i) seen |= !(Widened<S>(mask[i]) <= kHidden);
    return !seen;
  }
}

}  // namespace

template <class S>
void VisibleKeys::add_row(const S* mask) {
  constexpr int64_t kStride = 16 * kBlock;
  int64_t begin = 0, end = keys_;
  while (end >= kStride && all_hidden(mask + end - kStride, kStride)) end -= kStride;
  while (end >= kBlock && all_hidden(mask + end - kBlock, kBlock)) end -= kBlock;
  while (end > 0 && all_hidden(mask + end - 1, 1)) --end;
  if constexpr (!std::is_same_v<S, uint8_t>) {
    // With nothing plainly visible beside them, very negative terms share the weight.
    if (end == 0 || Widened<S>(mask[end - 1]) < kVisible) return void((begin_ = 0, end_ = keys_));
  }
  if (end == 0) return;
  while (begin + kBlock <= std::min(end, begin_) && all_hidden(mask + begin, kBlock))
    begin += kBlock;
  begin_ = std::min(begin_, begin);
  end_ = std::max(end_, std::min(round_up(end, kBlock), keys_));
}

void VisibleKeys::add(const Tile& mask, int64_t queries) {
  if (mask.col_stride != 1 || keys_ <= kBlock) begin_ = 0, end_ = keys_;
  if (mask.row_stride == 0) queries = 1;
  // The last query tends to see the most.
  for (int64_t query = queries - 1; query >= 0 && !are_all(); --query) {
    const Tile row = mask.at(query, 0);
    switch (row.dtype) {
      case DType::Bool: add_row(row.as<uint8_t>()); break;
      case DType::Float16: add_row(row.as<Float16>()); break;
      case DType::BFloat16: add_row(row.as<BFloat16>()); break;
      case DType::Float32: add_row(row.as<float>()); break;
      default: add_row(row.as<double>());
    }
  }
}

}  // namespace rt::cpu::RT_ISA
