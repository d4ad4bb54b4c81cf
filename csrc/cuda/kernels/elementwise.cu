// Whatever elementwise_packs.cu leaves: any strides, alignment and mix of dtypes. The operation is
// chosen at run time, so there is only one kernel for each number of inputs.
#include "cuda/kernels/elementwise.cuh"

namespace rt::cuda {
namespace {

template <int Arity>
struct Arguments {
  MapArguments<Arity> map;
  ElementwiseOp op;
  uint32_t first;
};

template <int Arity>
__global__ void __launch_bounds__(kBlockThreads)
    map_elements(const __grid_constant__ Arguments<Arity> arguments) {
  const MapArguments<Arity>& map = arguments.map;
  uint32_t offsets[Arity + 1][kElementsEach];
  const int inside = map.indexer.locate_own(offsets, arguments.first);
  float values[Arity][kElementsEach];
#pragma unroll
  for (int i = 0; i < Arity; ++i) load_elements(values[i], map.inputs[i], offsets[i + 1]);

  apply_operation<Arity>(arguments.op, values);
  map.out.store(values[0], offsets[0], inside);
}

template <int Arity = kMaxArity>
void launch_elements(ElementwiseOp op, const Walk& walk, uint32_t first) {
  if constexpr (Arity > 1) {
    if (walk.inputs.size() < Arity) return launch_elements<Arity - 1>(op, walk, first);
  }
  const Arguments<Arity> arguments{MapArguments<Arity>::of(walk, 1), op, first};
  launch_kernel(Gpu::of(walk.out), map_elements<Arity>,
                arguments.map.indexer.template blocks_for<kElementsEach>(first), kBlockThreads,
                arguments);
}

}  // namespace

void GpuKernels::run(const ElementwiseTask& task) const {
  require_supported(task.compute == DType::Float32 && computes_in(rule_of(task.op), task.compute),
                    "no CUDA kernel for this dtype");
  const Walk walk(task.out, task.inputs);
  const uint32_t done = elementwise_in_packs(task.op, walk);
  if (done < task.out.numel()) launch_elements(task.op, walk, done);
}

}  // namespace rt::cuda
