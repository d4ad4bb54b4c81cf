// The sums and extremes of a row, which its threads form together and always in the same order.
#pragma once

#include "cuda/kernels/row_thread.cuh"
#include "cuda/kernels/team.cuh"

namespace rt::cuda {

// Each element is added to a thread's part, and the parts are combined.
struct SumFold {
  static constexpr float kIdentity = 0;
  static RT_DEVICE float combine(float a, float b) { return a + b; }
  static RT_DEVICE float add(float part, float x) { return part + x; }
};
struct SquareFold : SumFold {
  static RT_DEVICE float add(float part, float x) { return fmaf(x, x, part); }
};
template <bool Largest>
struct ExtremeFold {
  static constexpr float kIdentity = Largest ? -INFINITY : INFINITY;
  static RT_DEVICE float combine(float a, float b) {
    return (Largest ? a > b : a < b) || a != a ? a : b;
  }
  static RT_DEVICE float add(float part, float x) { return combine(part, x); }
};

// For softmax, where a NaN reaches every result through the sum.
struct LargestNumberFold {
  static constexpr float kIdentity = -INFINITY;
  static RT_DEVICE float combine(float a, float b) { return fmaxf(a, b); }
  static RT_DEVICE float add(float part, float x) { return fmaxf(part, x); }
};

// A thread on its way through the windows of its row, and through the passes over them.
class RowMember : public RowThread {
 public:
  RT_DEVICE explicit RowMember(const RowArguments& arguments)
      : RowThread(arguments.geometry), arguments_(arguments) {}

  // After a run of the code: whether another is due.
  RT_DEVICE bool move_on(bool reached_end) {
    if (++window_ < arguments_.geometry.windows) return move_by(1), true;
    if (reached_end) return false;
    move_by(1 - window_);
    window_ = 0;
    return true;
  }

  template <class Fold>
  RT_DEVICE float own_part(const float (&values)[kHeld]) const {
    float part = Fold::kIdentity;
    if (is_full()) {
#pragma unroll
      for (float x : values) part = Fold::add(part, x);
    } else if (inside(0) > 0) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i % kQuad < inside(i / kQuad)) part = Fold::add(part, values[i]);
      }
    }
    return part;
  }

  // Turns the thread's part of total number `index` into the whole. False if that needs the other
  // windows, and so ends this run of the code.
  template <class Fold>
  RT_DEVICE bool complete(float& total, uint32_t index) {
    const uint32_t windows = arguments_.geometry.windows;
    if (windows == 1) return total = combined_in_team<Fold>(total), true;
    const uint32_t cell = arguments_.first_total_cell + index;
    if (index < complete_) return total = cells.single(cell), true;
    if (window_ > 0) total = Fold::combine(cells.single(cell), total);
    if (window_ + 1 == windows) {
      total = combined_in_team<Fold>(total);
      ++complete_;
    }
    cells.save_single(cell, total);
    return false;
  }

 private:
  static constexpr uint32_t kSegment = RowGeometry::kSegment;

  // Unlike a Team, this one need not be a power of two.
  template <class Fold>
  RT_DEVICE float combined_in_team(float part) const {
    const Divisor& members = arguments_.geometry.members;
    const auto exchange = [&](uint32_t distance) {
      const uint32_t other = __shfl_xor_sync(0xffffffff, __float_as_uint(part), distance);
      part = Fold::combine(part, __uint_as_float(other));
    };
    if (members.value <= kWarpThreads) {
#pragma unroll 1
      for (uint32_t distance = 1; distance < members.value; distance *= 2) exchange(distance);
      return part;
    }
#pragma unroll
    for (uint32_t distance = 1; distance < kSegment; distance *= 2) exchange(distance);

    __shared__ float posted[kMostRowThreads / kSegment];
    const uint32_t segments = members.value / kSegment, lane = threadIdx.x % kSegment;
    const float* teams = posted + members.divide(threadIdx.x) * segments;
    if (lane == 0) posted[threadIdx.x / kSegment] = part;
    __syncthreads();
    part = Fold::kIdentity;
#pragma unroll 1
    for (uint32_t i = lane; i < segments; i += kSegment) part = Fold::combine(part, teams[i]);
    __syncthreads();
#pragma unroll
    for (uint32_t distance = 1; distance < kSegment; distance *= 2) exchange(distance);
    return part;
  }

  const RowArguments& arguments_;

  uint32_t window_ = 0, complete_ = 0;
};

}  // namespace rt::cuda
