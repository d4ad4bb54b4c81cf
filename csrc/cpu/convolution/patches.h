// Convolution of inputs that are already laid out as tap planes.
#pragma once

#include "cpu/fusion/epilogue.h"
#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {

// Element k of a filter meets, for position x of output line y, the input at
// `offsets[k] + line_starts[y] + x` from the first channel of its group.
template <class T>
struct Patches {
  const T* planes;
  int64_t channel_elements;
  std::span<const int64_t> offsets, line_starts;
};

// How far past the planes filter_patches reads. multiply_patches reads one vector.
template <class T>
inline constexpr int64_t kPatchOverrun = 8 * Vec<T>::kLanes;

// The planes are those of `images` images of `out`, from `first_image` on.
template <class T>
struct PatchConvolution {
  const Tensor& out;
  const Tensor& weight;  // Dense, with the filters outermost.
  int64_t groups;
  const T* bias;
  const Epilogue& epilogue;
  Patches<T> patches;
  int64_t first_image = 0, images = out.size(0);
};

// As a matmul.
template <class T>
void multiply_patches(const PatchConvolution<T>& conv);

// Directly, into a contiguous output. Within each run of `height` lines, they start `pitch` apart.
template <class T>
void filter_patches(const PatchConvolution<T>& conv, int64_t height, int64_t pitch);

}  // namespace rt::cpu::RT_ISA
