// out[rows][cols] = A[rows][depth] B[depth][cols] + bias, for a batch of matrices.
//
// A, normally the weights, is read in place and B is packed. So nothing derived from a weight
// outlives a call, and a convolution differs from a matmul only in how it packs.
#pragma once

#include "cpu/blocking.h"
#include "cpu/gemm/pack.h"
#include "cpu/processor.h"

namespace rt::cpu::RT_ISA {

template <class T>
class Gemm {
 public:
  struct Matrices {
    Tile a, out;
    Addend<T> bias;  // If it is per column, readable up to a whole vector.
    Tile b = {};     // Only for prefetching, where B is a plain matrix.
  };

  explicit Gemm(const MatmulShape& shape) : shape(shape) {}
  void run() const;

  virtual Matrices matrices(int64_t batch) const = 0;
  // Packs part of B as pack.h describes.
  virtual void pack(T* panels, int64_t batch, int64_t first_k, int64_t depth, int64_t first_col,
                    int64_t cols) const = 0;

  // Called on each block of the output as soon as it is complete.
  virtual void finish(int64_t batch, int64_t first_row, int64_t rows, int64_t first_col,
                      int64_t cols) const = 0;

  const MatmulShape shape;

 protected:
  ~Gemm() = default;
};

// Torch multiplies bfloat16 with the processor's own instructions where it has them, and widening
// to float cannot keep up once arithmetic is the limit.
inline void leave_to_bfloat16_hardware(DType dtype, const MatmulShape& shape) {
  const bool large = shape.batches * shape.rows * shape.cols * shape.depth > (1 << 24) &&
                     std::min(shape.rows, shape.cols) >= 16;
  require_worthwhile(!(large && dtype == DType::BFloat16 && processor().bfloat16_matmuls),
                     "torch has bfloat16 matrix instructions on this processor");
}

}  // namespace rt::cpu::RT_ISA
