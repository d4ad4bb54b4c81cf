// What a device computes. The op layer has checked every argument and allocated every output, and
// it launches no task whose output is empty. Tensors may have any strides unless a task says
// otherwise. A kernel that cannot run a task throws Unsupported or TorchIsFaster.
#pragma once

#include <span>
#include <vector>

#include "common/elementwise_op.h"
#include "common/generator.h"
#include "core/scalar.h"
#include "core/tensor.h"

namespace rt {

// A tensor, which it does not own, or a number.
struct Operand {
  const Tensor* tensor = nullptr;
  Scalar number;

  Operand() = default;
  Operand(const Tensor& value) : tensor(&value) {}
  Operand(Scalar value) : number(value) {}
  Operand(double value) : number(value) {}
};

// Broadcasts and converts `source`.
struct CopyTask {
  const Tensor& out;
  Operand source;
};

// The inputs broadcast to `out`, and are converted to `compute`: float32, float64, int32, int64,
// or bool for the bitwise operations.
struct ElementwiseTask {
  ElementwiseOp op;
  DType compute;
  const Tensor& out;
  std::span<const Operand> inputs;
};

enum class ReduceOp { Sum, Product, Min, Max, AbsSum, AbsMax, SquareSum };

// Reduces the dimensions in which the contiguous `out` has size 1. The input is not empty.
struct ReduceTask {
  ReduceOp op;
  DType compute;
  const Tensor& out;
  const Tensor& input;
  // SquareSum, and a Sum in float64, subtract it first. Like `out`, of dtype `compute`.
  const Tensor* center = nullptr;
  double divisor = 1;
  bool square_root = false;  // Taken after the division.
};

// out[o, i] is the first n at which input[o, n, i] is values[o, i]; NaN matches NaN.
struct LocateTask {
  const Tensor& out;
  const Tensor& input;
  const Tensor& values;
};

// A running Sum or Product along dimension 1 of contiguous [outer, n, inner] tensors.
struct ScanTask {
  ReduceOp op;
  const Tensor& out;
  const Tensor& input;
};

// Along dimension 1 of contiguous [outer, n, inner] tensors.
struct SoftmaxTask {
  const Tensor& out;
  const Tensor& input;
  bool logarithm;
};

// Scales each row of a contiguous [rows, n] to unit mean square, after centering it if asked.
// The weight and the bias are null, or contiguous [n]. Except on a GPU they may instead be
// [groups, channels]: the rows take the groups in turn, and split evenly into their channels.
// There the tensors may also be [images, positions, groups, channels], with each group of an image
// centered and scaled as a whole.
struct NormTask {
  const Tensor& out;
  const Tensor& input;
  const Tensor* weight;
  const Tensor* bias;
  double epsilon;
  bool centered;
};

// out[..., m, n] = a[..., m, k] @ b[..., k, n] + bias, with k > 0. The batch broadcasts.
// The bias is null, [n] or [m, 1].
struct MatmulTask {
  const Tensor& out;
  const Tensor& a;
  const Tensor& b;
  const Tensor* bias;
};

// Per spatial axis: height, then width.
using AxisPair = std::array<int64_t, 2>;

// [batch, channels, height, width] tensors. `out` and the weight are each contiguous or
// channels-last. `padding` is what precedes the input; the size of `out` implies what follows it.
struct ConvolutionTask {
  const Tensor& out;
  const Tensor& input;
  const Tensor& weight;
  const Tensor* bias;
  AxisPair stride, padding, dilation;
  int64_t groups;
};

// The input positions that one output position covers along one axis; `count` is positive.
struct PoolWindow {
  int64_t first, count, divisor;
};

// [batch, channels, height, width] tensors, both contiguous or both channels-last.
struct PoolTask {
  ReduceOp op;  // Max, or Sum, which is divided by the two windows' divisors.
  const Tensor& out;
  const Tensor& input;
  std::array<std::vector<PoolWindow>, 2> windows;
  AxisPair dilation;
};

// [batch, heads, positions, features] tensors; consecutive query heads share a key head. The mask
// is null or [batch, heads, queries, keys]: added if float, true where a key is allowed if bool.
// A query with no allowed key gets zeros.
struct AttentionTask {
  const Tensor& out;
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  const Tensor* mask;
  double scale;  // Positive.
  bool causal;
  // Lets it leave unread the keys that the mask hides. A NaN among them then goes unnoticed.
  bool skips_hidden = false;
};

// out[..., i, ...] = input[..., index[..., i, ...], ...] along `dim`, for an int64 index that
// broadcasts to `out`. An index out of range is an InvalidArgument.
struct GatherTask {
  const Tensor& out;
  const Tensor& input;
  const Tensor& index;
  int dim;
};

// out[..., index[..., i, ...], ...] = source[..., i, ...] along `dim`, where the last i wins. The
// source has the shape of the int64 index. An index out of range is an InvalidArgument.
struct ScatterTask {
  const Tensor& out;
  const Tensor& source;
  const Tensor& index;
  int dim;
};

// The next three take [rows, n] floats of at most 32 bits, with n up to 2^28, and give int64
// indices. The rows of the results are contiguous. NaN counts as the largest number.

// Ties are left as libstdc++'s std::sort leaves them.
struct SortTask {
  const Tensor& out;
  const Tensor& indices;
  const Tensor& input;
  bool descending;
};

// Fills the [rows, k] results by the standard algorithms that torch calls, which settle ties.
struct TopKTask {
  const Tensor& out;
  const Tensor& indices;
  const Tensor& input;
  bool largest, sorted;
};

// Fills the [rows, k] `out` with the places of the largest quotients of a weight and an exponential
// draw, as torch does. The rows of weights are contiguous float32. One that is no distribution is
// an InvalidArgument.
struct SampleTask {
  const Tensor& out;
  const Tensor& weights;
  Generator generator;
};

// Row b of `out` combines the rows of `table` that rows[bounds[b]] to rows[bounds[b + 1] - 1] name,
// all in range. A bag without rows gives zeros. The maximum ignores a NaN after its first row.
struct BagTask {
  enum Mode { Sum, Mean, Max } mode;
  const Tensor& out;
  const Tensor& table;
  std::span<const int64_t> rows, bounds;
  const Tensor* factors;  // Null, or one for each of `rows`: contiguous, float32 or float64.
  int64_t skipped_row;    // Counts as absent from every bag.
};

// In common/quantized_tasks.h.
struct QuantizeTask;
struct DequantizeTask;
struct QuantizedMatmulTask;
struct FusedQuantizedMatmulTask;

// In common/fused_tasks.h.
struct RowProgramTask;
struct FusedMatmulTask;
struct FusedConvolutionTask;
struct PackedMatmulTask;
struct PackedConvolutionTask;

// Defined in image_tasks.h, gradient_tasks.h, image_gradient_tasks.h and optimizer_tasks.h.
struct VolumeConvolutionTask;
struct VolumePoolTask;
struct InterpolateTask;
struct PadTask;
struct ActivationBackwardTask;
struct NormBackwardTask;
struct SoftmaxBackwardTask;
struct CrossEntropyTask;
struct CrossEntropyBackwardTask;
struct DropoutTask;
struct AttentionForwardTask;
struct AttentionBackwardTask;
struct BatchNormTask;
struct BatchNormBackwardTask;
struct PoolIndicesTask;
struct PoolBackwardTask;
struct ConvolutionBackwardTask;
struct OptimizerStepTask;

// A device overrides the tasks of the operations that it supports.
class Kernels {
 public:
  // Whether the operands and results of its matmuls are rounded to float16.
  virtual bool multiplies_in_half() const { return false; }

  virtual void run(const CopyTask&) const { missing(); }
  virtual void run(const ElementwiseTask&) const { missing(); }
  virtual void run(const ReduceTask&) const { missing(); }
  virtual void run(const LocateTask&) const { missing(); }
  virtual void run(const ScanTask&) const { missing(); }
  virtual void run(const SoftmaxTask&) const { missing(); }
  virtual void run(const NormTask&) const { missing(); }
  virtual void run(const MatmulTask&) const { missing(); }
  virtual void run(const ConvolutionTask&) const { missing(); }
  virtual void run(const PoolTask&) const { missing(); }
  virtual void run(const AttentionTask&) const { missing(); }
  virtual void run(const GatherTask&) const { missing(); }
  virtual void run(const ScatterTask&) const { missing(); }
  virtual void run(const SortTask&) const { missing(); }
  virtual void run(const TopKTask&) const { missing(); }
  virtual void run(const SampleTask&) const { missing(); }
  virtual void run(const BagTask&) const { missing(); }
  virtual void run(const QuantizeTask&) const { missing(); }
  virtual void run(const DequantizeTask&) const { missing(); }
  virtual void run(const QuantizedMatmulTask&) const { missing(); }
  virtual void run(const RowProgramTask&) const { missing(); }
  virtual void run(const FusedMatmulTask&) const { missing(); }
  virtual void run(const FusedConvolutionTask&) const { missing(); }
  virtual void run(const FusedQuantizedMatmulTask&) const { missing(); }
  virtual void run(const PackedMatmulTask&) const { missing(); }
  virtual void run(const PackedConvolutionTask&) const { missing(); }
  virtual void run(const VolumeConvolutionTask&) const { missing(); }
  virtual void run(const VolumePoolTask&) const { missing(); }
  virtual void run(const InterpolateTask&) const { missing(); }
  virtual void run(const PadTask&) const { missing(); }
  virtual void run(const ActivationBackwardTask&) const { missing(); }
  virtual void run(const NormBackwardTask&) const { missing(); }
  virtual void run(const SoftmaxBackwardTask&) const { missing(); }
  virtual void run(const CrossEntropyTask&) const { missing(); }
  virtual void run(const CrossEntropyBackwardTask&) const { missing(); }
  virtual void run(const DropoutTask&) const { missing(); }
  virtual void run(const AttentionForwardTask&) const { missing(); }
  virtual void run(const AttentionBackwardTask&) const { missing(); }
  virtual void run(const BatchNormTask&) const { missing(); }
  virtual void run(const BatchNormBackwardTask&) const { missing(); }
  virtual void run(const PoolIndicesTask&) const { missing(); }
  virtual void run(const PoolBackwardTask&) const { missing(); }
  virtual void run(const ConvolutionBackwardTask&) const { missing(); }
  virtual void run(const OptimizerStepTask&) const { missing(); }

 protected:
  ~Kernels() = default;
  [[noreturn]] static void missing() { unsupported("the device has no kernel for this operation"); }
};

template <class Task>
void launch(const Task& task) {
  if (task.out.numel() > 0) task.out.device().kernels().run(task);
}

}  // namespace rt
