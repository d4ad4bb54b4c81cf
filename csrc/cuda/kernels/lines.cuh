// For kernels that map each line along dimension 1 of a contiguous [outer, n, inner] tensor to a
// line of the same shape: softmax, the norms and the scans.
#pragma once

#include "cuda/kernels/indexer.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/team.cuh"

namespace rt::cuda {

inline constexpr int kMostLineThreads = 1024;
using LineTeam = Team<kMostLineThreads>;

// The packs that a thread holds at once: 64 bytes, or 16 single elements.
template <int Width>
inline constexpr int kPacksHeld = Width == 1 ? 16 : 4;

struct Lines {
  uint32_t count, length;
  Divisor inner;
  Teams teams;

  // Whether lines of this shape can move in packs of `width` in all of these, which may be null.
  static bool are_packed(const Dims& shape, int width, std::initializer_list<const Tensor*> all) {
    return shape[2] == 1 && shape[1] % width == 0 &&
           std::ranges::all_of(all, [&](const Tensor* x) { return !x || is_aligned(*x, width); });
  }

  // Teams are large enough to hold a whole line, if a block is.
  template <int Width>
  static Lines of(const Tensor& tensor, const Dims& shape) {
    require_32_bit_offsets(tensor);
    const int64_t count = shape[0] * shape[2];
    const bool across = shape[2] > 1;
    // A thread visits its packs in turn, so while the GPU has threads to spare it gets only one.
    const Gpu& gpu = Gpu::of(tensor);
    const bool is_small = !across && count * (shape[1] / Width) <= gpu.resident_threads / 4;
    const Teams::Limits limits{is_small ? 1 : kPacksHeld<Width>, kMostLineThreads, across ? 16 : 1,
                               kMostLineThreads};
    return {uint32_t(count), uint32_t(shape[1]), Divisor::of(shape[2]),
            Teams::plan(gpu, count, shape[1] / Width, across, limits)};
  }

  dim3 blocks() const { return dim3(teams.blocks_for(count)); }

  RT_DEVICE uint32_t start_of(uint32_t line) const {
    const uint32_t outer = inner.divide(line);
    return outer * length * inner.value + (line - outer * inner.value);
  }
};

// One thread's share of a line, for a kernel that makes several passes over it. A line that fits
// the team's registers is read once. A longer one is read again in each pass, a window at a time.
template <class T, int Width>
class HeldLine {
  static constexpr int kPacks = kPacksHeld<Width>;

 public:
  RT_DEVICE HeldLine(const T* data, const Lines& lines, const LineTeam& team)
      : is_resident(lines.length / Width <= kPacks * team.members),
        data_(data),
        start_(lines.start_of(team.line)),
        stride_(Width == 1 ? lines.inner.value : Width),
        steps_(team.line < lines.count ? lines.length / Width : 0),
        member_(team.member),
        members_(team.members) {}

  // Calls `visit(values, offset in the tensor, position in the line)` for each pack. What it writes
  // to the values is there in the next pass only if the line is resident.
  template <class Visit>
  RT_DEVICE void pass(const Visit& visit) {
#pragma unroll 1
    for (uint32_t first = member_; first < steps_; first += kPacks * members_) {
      if (!is_loaded_) load(first);
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const uint32_t step = first + k * members_;
        if (step < steps_) visit(values_[k], start_ + step * stride_, step * Width);
      }
    }
    is_loaded_ = is_resident;
  }

  const bool is_resident;

 private:
  RT_DEVICE void load(uint32_t first) {
    Pack<T, Width> packs[kPacks] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const uint32_t step = first + k * members_;
      if (step < steps_) packs[k] = load_pack<Width>(data_, start_ + step * stride_);
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < Width; ++i) values_[k][i] = packs[k][i];
    }
  }

  const T* const data_;
  const uint32_t start_, stride_, steps_, member_, members_;
  bool is_loaded_ = false;
  float values_[kPacks][Width] = {};
};

}  // namespace rt::cuda
