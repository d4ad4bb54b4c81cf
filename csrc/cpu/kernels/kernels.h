// One instruction set's kernels. Each is defined in the file named after its task.
#pragma once

#include "cpu/isa_kernels.h"
#include "cpu/simd/isa.h"

namespace rt::cpu::RT_ISA {

// A parallel region costs a microsecond or two: about this many elements of a simple loop.
inline constexpr int64_t kElementGrain = 8192;
// And about this many multiply-adds of a matmul, with the cache misses that sharing brings.
inline constexpr int64_t kMatmulGrain = 65536;

class VectorKernels final : public IsaKernels {
 public:
  void run(const CopyTask&) const override;
  void run(const ElementwiseTask&) const override;
  void run(const ReduceTask&) const override;
  void run(const LocateTask&) const override;
  void run(const ScanTask&) const override;
  void run(const SoftmaxTask&) const override;
  void run(const NormTask&) const override;
  void run(const MatmulTask&) const override;
  void run(const ConvolutionTask&) const override;
  void run(const PoolTask&) const override;
  void run(const AttentionTask&) const override;
  void run(const GatherTask&) const override;
  void run(const ScatterTask&) const override;
  void run(const SortTask&) const override;
  void run(const TopKTask&) const override;
  void run(const SampleTask&) const override;
  void run(const BagTask&) const override;
  void run(const QuantizeTask&) const override;
  void run(const DequantizeTask&) const override;
  void run(const QuantizedMatmulTask&) const override;
  void run(const RowProgramTask&) const override;
  void run(const FusedMatmulTask&) const override;
  void run(const FusedConvolutionTask&) const override;
  void run(const FusedQuantizedMatmulTask&) const override;
  void run(const PackedMatmulTask&) const override;
  void run(const PackedConvolutionTask&) const override;
  void run(const VolumeConvolutionTask&) const override;
  void run(const VolumePoolTask&) const override;
  void run(const InterpolateTask&) const override;
  void run(const PadTask&) const override;
  void run(const ActivationBackwardTask&) const override;
  void run(const NormBackwardTask&) const override;
  void run(const SoftmaxBackwardTask&) const override;
  void run(const CrossEntropyTask&) const override;
  void run(const CrossEntropyBackwardTask&) const override;
  void run(const DropoutTask&) const override;
  void run(const AttentionForwardTask&) const override;
  void run(const AttentionBackwardTask&) const override;
  void run(const BatchNormTask&) const override;
  void run(const BatchNormBackwardTask&) const override;
  void run(const PoolIndicesTask&) const override;
  void run(const PoolBackwardTask&) const override;
  void run(const ConvolutionBackwardTask&) const override;
  void run(const OptimizerStepTask&) const override;
  float burn(int64_t operations) const override;
};

// Calls `function.operator()<T>()` with the type in which a float dtype is computed.
template <class Function>
void with_float_type(DType dtype, const Function& function) {
  if (dtype == DType::Float64) return function.template operator()<double>();
  function.template operator()<float>();
}

// The same for any dtype: narrow integers are computed in int32_t, and bool in uint8_t.
template <class Function>
void with_lane_type(DType dtype, const Function& function) {
  if (is_float(dtype)) return with_float_type(dtype, function);
  if (dtype == DType::Int64) return function.template operator()<int64_t>();
  if (dtype == DType::Bool) return function.template operator()<uint8_t>();
  function.template operator()<int32_t>();
}

// The dtype that lanes of T hold.
template <class T>
inline constexpr DType lane_dtype = std::is_same_v<T, uint8_t> ? DType::Bool : dtype_of<T>;

}  // namespace rt::cpu::RT_ISA
