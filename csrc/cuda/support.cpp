// Which calls a GPU takes. Its kernels would send the others to torch too, but only after an
// allocation and an exception, which take longer than a launch.
#include <initializer_list>

#include "common/op_info.h"
#include "core/tensor.h"
#include "cuda/device.h"

namespace rt::cuda {
namespace {

constexpr Support kNoKernel{Support::No, "no CUDA kernel"};
constexpr Support kNoKernelForDType{Support::No, "no CUDA kernel for this dtype"};
constexpr Support kCopyLeftToTorch{Support::TorchIsFaster, "copies and fills are left to torch"};
constexpr Support kLeftToCublas{Support::TorchIsFaster, "cuBLAS is better at this matmul"};

bool is_one_of(const OpInfo& op, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, op.name) != names.end();
}

bool is_program(const OpInfo& op) { return is_one_of(op, {"row_program", "fused_rows"}); }

Support supports_some_calls(const OpInfo& op) {
  switch (op.family) {
    case OpFamily::Elementwise:
    case OpFamily::Comparison:
    case OpFamily::Reduction: return op.dtypes & kFloats ? Support{} : kNoKernel;
    case OpFamily::Normalization:
      return is_one_of(op, {"softmax", "log_softmax", "layer_norm", "rms_norm"}) ? Support{}
                                                                                 : kNoKernel;
    case OpFamily::Quantized:
      return is_one_of(op, {"quantized_linear", "fused_quantized_linear", "quantized_experts",
                            "quantized_embedding", "dequantize_rows"})
                 ? Support{}
                 : kNoKernel;
    case OpFamily::Matmul:
      if (is_one_of(op, {"grouped_mm"})) return kNoKernel;
      return is_one_of(op, {"linear"}) ? Support{} : kLeftToCublas;
    case OpFamily::Fused:
    case OpFamily::Composite:
      return is_program(op) || is_one_of(op, {"fused_linear", "append", "laid_out"}) ? Support{}
                                                                                     : kNoKernel;
    case OpFamily::Conversion:
    case OpFamily::Padding:
    case OpFamily::Creation: return kCopyLeftToTorch;
    case OpFamily::Indexing: return is_one_of(op, {"cat", "stack"}) ? kCopyLeftToTorch : kNoKernel;
    default: return kNoKernel;
  }
}

int64_t rows_of(const Tensor& input) {
  return input.rank() == 0 ? 1 : input.numel() / input.size(-1);
}

// Kernels count in 32 bits. The result of a formula can be larger than any of its operands.
bool is_huge(const OpInfo& op, Operands operands) {
  if (op.family == OpFamily::Quantized) return false;
  const bool broadcasts = is_program(op) || op.family <= OpFamily::Comparison;
  Dims from_last = Dims::filled(kMaxRank, 1);
  for (const Tensor* tensor : operands) {
    if (std::max(tensor->numel(), span_of(tensor->shape(), tensor->strides())) > INT32_MAX)
      return true;
    for (int back = 0; broadcasts && back < tensor->rank(); ++back) {
      from_last[back] = std::max(from_last[back], tensor->size(-1 - back));
    }
  }
  double count = 1;
  for (int64_t size : from_last) count *= size;
  return count > INT32_MAX;
}

bool has_gaps_in_rows(const Tensor* matrix) {
  return matrix->rank() > 0 && matrix->size(-1) > 1 && matrix->stride(-1) != 1;
}

// The reasons that lie in sizes and strides, and not in dtypes.
Support supports_layouts(const OpInfo& op, Operands operands) {
  constexpr size_t kMostPieces = 4;
  if (is_huge(op, operands)) return {Support::No, "a tensor spans 2^31 elements or more"};
  if (op.family == OpFamily::Indexing && operands.size() > kMostPieces) {
    return {Support::No, "torch joins many tensors in one launch"};
  }
  const bool is_linear = is_one_of(op, {"linear", "fused_linear"}) && operands.size() >= 2;
  return is_linear && std::ranges::any_of(operands.first(2), has_gaps_in_rows) ? kLeftToCublas
                                                                               : Support{};
}

}  // namespace

Support supports(const OpInfo& op, Operands operands) {
  const Support some = supports_some_calls(op);
  if (some.answer == Support::No || operands.empty()) return some;
  if (const Support layouts = supports_layouts(op, operands); layouts.reason) return layouts;
  if (some.reason) return some;
  bool suits = is_program(op) ||
               is_one_of(op, {"all", "any", "laid_out", "quantized_embedding", "dequantize_rows"});
  for (const Tensor* tensor : operands) {
    if (tensor->numel() == 0) return {Support::No, "an operand is empty"};
    if (tensor->dtype() == DType::Float64) return kNoKernelForDType;
    suits |= is_float(tensor->dtype());
  }
  if (!suits) return kNoKernelForDType;
  const bool is_tall =
      (is_one_of(op, {"linear", "fused_linear"}) && rows_of(*operands[0]) > kMostMatmulRows) ||
      (is_one_of(op, {"quantized_linear", "fused_quantized_linear"}) &&
       rows_of(*operands[0]) > most_quantized_rows(operands[0]->dtype()));
  return is_tall ? kLeftToCublas : Support{};
}

}  // namespace rt::cuda
