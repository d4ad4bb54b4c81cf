// Tasks that are declared and have no kernel yet. A definition elsewhere takes precedence.
#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_ISA {

[[gnu::weak]] void VectorKernels::run(const VolumeConvolutionTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const VolumePoolTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const InterpolateTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const PadTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const ActivationBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const NormBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const SoftmaxBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const CrossEntropyTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const CrossEntropyBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const DropoutTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const AttentionForwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const AttentionBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const BatchNormTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const BatchNormBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const GroupNormBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const PoolIndicesTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const PoolBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const ConvolutionBackwardTask&) const { missing(); }
[[gnu::weak]] void VectorKernels::run(const OptimizerStepTask&) const { missing(); }

}  // namespace rt::cpu::RT_ISA
