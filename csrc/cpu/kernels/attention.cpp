#include "cpu/attention/algorithms.h"
#include "cpu/gemm/few_vectors.h"

namespace rt::cpu::RT_ISA {

void VectorKernels::run(const AttentionTask& task) const {
  const bool readable_in_place = task.key.stride(3) == 1 && task.value.stride(3) == 1;
  with_float_type(task.out.dtype(), [&]<class T> {
    if (task.query.size(2) <= kFewVectors && readable_in_place)
      return attend_with_few_queries<T>(task);
    attend_in_tiles<T>(task);
  });
}

}  // namespace rt::cpu::RT_ISA
