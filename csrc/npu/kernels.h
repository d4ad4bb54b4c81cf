// The NPU's tasks: the CPU's arithmetic on the NPU's memory, and a charge to the simulated clock.
#pragma once

#include "common/fused_tasks.h"
#include "common/one_pass.h"
#include "npu/settings.h"

namespace rt::npu {

class SimulatedKernels final : public Kernels, public OnePassReductions {
 public:
  bool multiplies_in_half() const override { return settings().half_matmuls; }

  // vector_unit.cpp
  void run(const CopyTask&) const override;
  void run(const ElementwiseTask&) const override;
  void run(const ReduceTask&) const override;

  void run(const ScanTask&) const override;
  void run(const SoftmaxTask&) const override;
  void run(const NormTask&) const override;
  void run(const PoolTask&) const override;
  void run(const PadTask&) const override;
  void run(const DequantizeTask&) const override;
  void run(const RowProgramTask&) const override;
  void find_extremes(ReduceOp op, const Tensor& values, const Tensor& indices,
                     const Tensor& input) const override;
  void sum_squared_deviations(const ReduceTask&) const override;

  // matrix_unit.cpp
  void run(const MatmulTask&) const override;
  void run(const ConvolutionTask&) const override;
  void run(const AttentionTask&) const override;
  void run(const QuantizedMatmulTask&) const override;
  void run(const FusedMatmulTask&) const override;
  void run(const FusedConvolutionTask&) const override;
};

// Vector operations for each element.
int64_t cost_of(const Program& program);

}  // namespace rt::npu
