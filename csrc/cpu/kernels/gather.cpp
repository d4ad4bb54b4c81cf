#include "common/loop_nest.h"
#include "core/parallel.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_LEVEL {
namespace {

enum { kOut, kInput, kIndex };

[[gnu::always_inline]] inline int64_t checked(int64_t index, uint64_t limit) {
  require(static_cast<uint64_t>(index) < limit, "an index is out of range");
  return index;
}

template <class T>
[[gnu::noinline]] void gather_run(T* to, const T* from, const int64_t* index, int64_t count,
                                  LoopNest::Offsets step, int64_t indexed_stride, uint64_t limit) {
  const int64_t out_step = step[kOut], input_step = step[kInput], index_step = step[kIndex];
  if (index_step == 0 && input_step == 1 && out_step == 1) {
    std::copy_n(from + checked(*index, limit) * indexed_stride, count, to);
  } else if (index_step == 1 && input_step == 0 && out_step == 1 && indexed_stride == 1) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) to[i] = from[checked(index[i], limit)];
  } else {
    for (; count > 0; --count, to += out_step, from += input_step, index += index_step) {
      *to = from[checked(*index, limit) * indexed_stride];
    }
  }
}

// T is any type of the elements' size.
template <class T>
void gather(const GatherTask& task) {
  const uint64_t limit = task.input.size(task.dim);
  const int64_t indexed_stride = task.input.stride(task.dim);
  // The loops leave the indexed dimension of the input alone.
  Dims strides = task.input.strides();
  strides[task.dim] = 0;
  const Tensor input = task.input.as_strided(task.out.shape(), strides);
  const Tensor* const operands[] = {&task.out, &input, &task.index};
  LoopNest nest = LoopNest::over(task.out.shape(), operands, 3);
  nest.simplify(kOut);

  const int64_t length = nest[0].size, pieces = ceil_div(length, kElementGrain);
  const int64_t out_step = nest[0].stride[kOut], input_step = nest[0].stride[kInput];
  const int64_t index_step = nest[0].stride[kIndex];
  const int64_t* const indices = task.index.data<int64_t>();
  const int64_t grain = ceil_div(kElementGrain, length);
  parallel_for(nest.count(1) * pieces, grain, [&](int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t run = pieces == 1 ? job : job / pieces;
      const int64_t first = (job - run * pieces) * kElementGrain;
      const int64_t count = std::min(kElementGrain, length - first);
      const LoopNest::Offsets at = nest.offsets(run, 1);
      T* to = reinterpret_cast<T*>(task.out.bytes()) + at[kOut] + first * out_step;
      const T* from = reinterpret_cast<T*>(input.bytes()) + at[kInput] + first * input_step;
      const int64_t* index = indices + at[kIndex] + first * index_step;
      gather_run(to, from, index, count, nest[0].stride, indexed_stride, limit);
    }
  });
}

}  // namespace

void VectorKernels::run(const GatherTask& task) const {
  switch (size_of(task.out.dtype())) {
    case 1: return gather<int8_t>(task);
    case 2: return gather<int16_t>(task);
    case 4: return gather<int32_t>(task);
    default: return gather<int64_t>(task);
  }
}

}  // namespace rt::cpu::RT_LEVEL
