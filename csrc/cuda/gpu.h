#pragma once

#include "common/one_pass.h"
#include "cuda/memory.h"
#include "cuda/uploader.h"

namespace rt::cuda {

// Each is defined in the file of kernels/ that is named after its task. They launch on the host's
// current stream and never wait, so a graph can capture them.
class GpuKernels final : public Kernels, public OnePassReductions {
 public:
  using Kernels::run;
  void run(const CopyTask&) const override;
  void run(const ElementwiseTask&) const override;
  void run(const ReduceTask&) const override;

  void run(const ScanTask&) const override;
  void run(const SoftmaxTask&) const override;
  void run(const NormTask&) const override;
  void run(const MatmulTask&) const override;
  void run(const RowProgramTask&) const override;
  void run(const FusedMatmulTask&) const override;
  void run(const DequantizeTask&) const override;
  void run(const QuantizedMatmulTask&) const override;
  void run(const FusedQuantizedMatmulTask&) const override;
  void find_extremes(ReduceOp, const Tensor&, const Tensor&, const Tensor&) const override;
  void sum_squared_deviations(const ReduceTask&) const override;
};

class Gpu final : public Device {
 public:
  Gpu(int ordinal, const cudaDeviceProp& properties, GpuMemory* memory);

  static const Gpu& of(const Tensor& tensor) { return static_cast<const Gpu&>(tensor.device()); }

  Support supports(const OpInfo& op, Operands operands) const override {
    return cuda::supports(op, operands);
  }
  const Kernels& kernels() const override { return kernels_; }
  void copy_from_host(void* target, const void* source, size_t bytes) override;
  void copy_to_host(void* target, const void* source, size_t bytes) override;
  void synchronize() override;
  void empty_cache() override;
  void* allocate_externally(const Dims& shape, const Dims& strides, DType dtype) override {
    return host.allocate(ordinal, shape, strides, dtype);
  }

  const int ordinal;
  const int multiprocessors;
  const int64_t resident_threads;    // How many it runs at once.
  const int64_t block_shared_bytes;  // The most shared memory that a block can ask for.

 private:
  const GpuKernels kernels_;
  GpuMemory& source_;  // The allocator owns it.
  Uploader uploader_;
};

}  // namespace rt::cuda
