#include "cpu/attention/algorithms.h"
#include "cpu/attention/visible_keys.h"

namespace rt::cpu::RT_ISA {
namespace {

void attend(const AttentionTask& task) {
  // transformers passes the heads that share a key head as that many queries.
  const int64_t queries = task.query.size(2), group = task.query.size(1) / task.key.size(1);
  const bool are_few = queries <= 4 || (queries * group <= 8 && task.key.size(2) >= 128);
  with_float_type(task.out.dtype(), [&]<class T> {
    if (are_few && task.key.stride(3) == 1 && task.value.stride(3) == 1)
      return attend_with_few_queries<T>(task);
    attend_in_tiles<T>(task);
  });
}

VisibleKeys visible_to_any_query(const Tensor& mask) {
  const auto distinct = [&](int dim) { return mask.stride(dim) == 0 ? 1 : mask.size(dim); };
  VisibleKeys visible(mask.size(3));
  for (int64_t batch = 0; batch < distinct(0); ++batch) {
    for (int64_t head = 0; head < distinct(1); ++head)
      visible.add(head_of(mask, batch, head), mask.size(2));
  }
  return visible;
}

}  // namespace

void VectorKernels::run(const AttentionTask& task) const {
  if (!task.mask || !task.skips_hidden) return attend(task);
  // Once for all heads, and before the work is shared out by its size.
  const VisibleKeys visible = visible_to_any_query(*task.mask);
  if (visible.are_all()) return attend(task);
  const int64_t first = visible.begin(), count = visible.end() - first;
  const Tensor mask = task.mask->narrow(3, first, count);
  attend({task.out, task.query, task.key.narrow(2, first, count),
          task.value.narrow(2, first, count), &mask, task.scale, task.causal, true});
}

}  // namespace rt::cpu::RT_ISA
