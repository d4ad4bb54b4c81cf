#include "cpu/kernels/reduction_walk.h"

#include <bit>

namespace rt::cpu::RT_ISA {

ReductionWalk::ReductionWalk(const ReduceTask& task, int lanes) : task_(task) {
  for (int dim = task.input.rank() - 1; dim >= 0; --dim) {
    LoopNest& nest = task.out.shape()[dim] == 1 ? reduced_ : kept_;
    const int64_t out_stride = &nest == &kept_ ? task.out.strides()[dim] : 0;
    nest.add(task.input.shape()[dim], {task.input.strides()[dim], out_stride});
  }
  kept_.simplify(kInput);
  reduced_.simplify(kInput);
  const LoopNest::Loop &kept = kept_[0], &reduced = reduced_[0];
  if (kept.size > 1 && reduced.stride[kInput] == kept.size * kept.stride[kInput]) {
    constexpr int64_t kWideEnough = 256, kFewestRows = 16;
    const int64_t most = std::min(kWideEnough / kept.size, reduced.size / kFewestRows);
    joined_ = std::bit_floor<uint64_t>(std::max<int64_t>(most, 1));
  }
  const bool kept_is_inner = kept.stride[kInput] < reduced.stride[kInput];
  across_ = reduced.size < 16 ? kept.size > reduced.size
                              : kept_is_inner && kept.size * joined_ >= std::min(lanes, 8);
  if (!across_) joined_ = 1;
  block_ = std::min(reduced.size, across_ ? kColumnBlock * joined_ : kRowBlock);
  blocks_per_run_ = ceil_div(reduced.size, block_);
  const int64_t strip_elements =
      std::clamp(task.input.numel() / 16, kElementGrain, 8 * kElementGrain);
  strip_ = std::min(
      kept.size,
      across_ ? kStrip : std::clamp<int64_t>(strip_elements / reduced_.count(), 1, kStrip));
  strips_per_run_ = ceil_div(kept.size, strip_);
}

ReductionWalk::Strip ReductionWalk::strip_at(int64_t index) const {
  const LoopNest::Offsets offsets = kept_.offsets(index / strips_per_run_, 1);
  const int64_t first = index % strips_per_run_ * strip_;
  const int64_t width = std::min(strip_, kept_[0].size - first);
  const Tile input =
      Tile::of(task_.input, offsets[kInput], reduced_[0].stride[kInput], kept_[0].stride[kInput]);
  return {input.at(0, first), offsets[kOutput] + first * kept_[0].stride[kOutput], width,
          width * joined_};
}

}  // namespace rt::cpu::RT_ISA
