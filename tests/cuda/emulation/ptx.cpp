// The instructions of csrc/cuda/kernels/ptx.cuh, from the PTX manual.
#include "cuda/kernels/ptx.cuh"

namespace rt::cuda {
namespace {

template <class Half>
float element(const uint32_t* words, int i) {
  return std::bit_cast<Half>(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
}

// The manual leaves the rounding open. Tensor cores have been measured to align all the terms with
// the largest and to cut off, not round, both those and the sum. This keeps no more bits than they
// do.
float truncated_sum(const double (&terms)[17]) {
  double largest = 0, sum = 0;
  for (double term : terms) largest = std::max(largest, std::abs(term)), sum += term;
  if (!std::isfinite(sum) || largest == 0) return sum;
  const double unit = std::ldexp(1, std::ilogb(largest) - 23);
  sum = 0;
  for (double term : terms) sum += static_cast<int64_t>(term / unit) * unit;
  const float nearest = sum;
  return std::isfinite(nearest) && std::abs(nearest) > std::abs(sum) ? std::nextafter(nearest, 0.0f)
                                                                     : nearest;
}

}  // namespace

// "Matrix Fragments for mma.m16n8k16 with floating point type". CUTLASS's MMA_Traits agree.
template <class Half>
void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  // A lane may post its next operands while others still read these. No other warp runs meanwhile.
  static struct {
    double a[16][16], b[16][8];
  } posted[2];
  static bool turns[32];
  const int lane = threadIdx.x % 32, group = lane >> 2, in_group = lane % 4;
  auto& matrices = posted[turns[lane] = !turns[lane]];
  for (int i = 0; i < 8; ++i) {
    const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
    matrices.a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element<Half>(a, i);
  }
  for (int i = 0; i < 4; ++i) {
    matrices.b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element<Half>(b, i);
  }
  __shfl_xor_sync(0xffffffff, 0, 0);  // All of the warp must get here.
  for (int i = 0; i < 4; ++i) {
    const int row = i < 2 ? group : group + 8, col = in_group * 2 + (i & 1);
    double terms[17];
    for (int k = 0; k < 16; ++k) terms[k] = matrices.a[row][k] * matrices.b[k][col];
    terms[16] = d[i];
    d[i] = truncated_sum(terms);
  }
}

template <class Half>
uint32_t add_pairs(uint32_t a, uint32_t b) {
  const auto sum = [&](int i) { return Half(element<Half>(&a, i) + element<Half>(&b, i)).bits; };
  return sum(0) | uint32_t{sum(1)} << 16;
}

template void mma<Float16>(float (&)[4], const uint32_t (&)[4], const uint32_t (&)[2]);
template void mma<BFloat16>(float (&)[4], const uint32_t (&)[4], const uint32_t (&)[2]);
template uint32_t add_pairs<Float16>(uint32_t, uint32_t);
template uint32_t add_pairs<BFloat16>(uint32_t, uint32_t);

}  // namespace rt::cuda
