#include "common/loop_nest.h"
#include "core/parallel.h"
#include "cpu/kernels/kernels.h"

namespace rt::cpu::RT_ISA {
namespace {

// An index out of range ends it midway, as it ends torch's. torch then raises its own error.
template <class T>
RT_INLINE void scatter_line(T* to, int64_t to_step, const T* from, int64_t from_step,
                            const int64_t* places, int64_t step, int64_t count, uint64_t limit) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    const int64_t place = places[i * step];
    require(uint64_t(place) < limit, "an index is out of range");
    to[place * to_step] = from[i * from_step];
  }
}

// T is any type of the elements' size.
template <class T>
void scatter(const ScatterTask& task) {
  const Tensor &out = task.out, &source = task.source, &index = task.index;
  const int64_t count = index.size(task.dim), out_step = out.stride(task.dim),
                source_step = source.stride(task.dim), index_step = index.stride(task.dim);
  const int64_t limit = out.size(task.dim);
  LoopNest lines;
  for (int dim = index.rank() - 1; dim >= 0; --dim) {
    if (dim != task.dim)
      lines.add(index.size(dim), {out.stride(dim), source.stride(dim), index.stride(dim)});
  }
  parallel_for(lines.count(), ceil_div(kElementGrain, count), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const LoopNest::Offsets at = lines.offsets(line);
      T* const to = reinterpret_cast<T*>(out.bytes()) + at[0];
      const T* const from = reinterpret_cast<const T*>(source.bytes()) + at[1];
      const int64_t* const places = index.data<int64_t>() + at[2];
      if (out_step == 1 && source_step == 1 && index_step == 1) {
        scatter_line(to, 1, from, 1, places, 1, count, limit);
      } else {
        scatter_line(to, out_step, from, source_step, places, index_step, count, limit);
      }
    }
  });
}

}  // namespace

void VectorKernels::run(const ScatterTask& task) const {
  switch (size_of(task.out.dtype())) {
    case 1: return scatter<uint8_t>(task);
    case 2: return scatter<int16_t>(task);
    case 4: return scatter<int32_t>(task);
    default: return scatter<int64_t>(task);
  }
}

}  // namespace rt::cpu::RT_ISA
