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
    case OpFamily::Creation: return {Support::TorchIsFaster, "copies and fills are left to torch"};
    default: return kNoKernel;
  }
}

int64_t rows_of(const Tensor& input) {
  return input.rank() == 0 ? 1 : input.numel() / input.size(-1);
}

}  // namespace

Support supports(const OpInfo& op, Operands operands) {
  if (const Support support = supports_some_calls(op); support.reason || operands.empty())
    return support;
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
