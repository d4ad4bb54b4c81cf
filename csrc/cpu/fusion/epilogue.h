// Applies an epilogue to a block of the output that was just written, and is still in the cache.
#pragma once

#include <utility>

#include "common/fused_tasks.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {

// A part of an output seen as [positions][channels].
struct OutputBlock {
  int64_t first_position, positions, first_channel, channels;
};

inline bool has_work(const Epilogue& epilogue) {
  return epilogue.bias || epilogue.scale || epilogue.residual || epilogue.activation;
}

// `out` and the residual are matrices, or else images whose rows follow one another.
void finish_block(const Epilogue& epilogue, const Tensor& out, int64_t image,
                  const OutputBlock& block);

// Takes out of an epilogue the bias that no scale precedes, for a matmul to start its sums from.
inline const Tensor* take_bias(Epilogue& epilogue) {
  return std::exchange(epilogue.scale ? epilogue.inner_bias : epilogue.bias, nullptr);
}

// Whether the activation is a plain ReLU, which kernels apply in their registers.
inline bool is_relu(const Program* activation) {
  return activation && activation->steps.size() == 1 &&
         activation->steps[0].op == ElementwiseOp::relu;
}

}  // namespace rt::cpu::RT_ISA
