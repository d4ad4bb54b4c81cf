#include "common/loop_nest.h"
#include "core/parallel.h"
#include "cpu/kernels/kernels.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

bool all_below(const int64_t* index, int64_t stride, int64_t count, uint64_t limit) {
  using V = Vec<int64_t>;
  V signs = 0;  // Of each index, and of the room above it.
  int64_t i = 0;
  for (; stride == 1 && i + V::kLanes <= count; i += V::kLanes) {
    const V some = V::load(index + i);
    signs = signs | some | (V(limit - 1) - some);
  }
  for (; i < count; ++i) {
    if (uint64_t(index[i * stride]) >= limit) return false;
  }
  return !any(signs < 0);
}

// T is any type of the elements' size.
template <class T>
void scatter(const ScatterTask& task) {
  const Tensor &out = task.out, &source = task.source, &index = task.index;
  const int64_t count = index.size(task.dim), out_step = out.stride(task.dim),
                source_step = source.stride(task.dim), index_step = index.stride(task.dim);
  LoopNest lines;
  for (int dim = index.rank() - 1; dim >= 0; --dim) {
    if (dim != task.dim)
      lines.add(index.size(dim), {out.stride(dim), source.stride(dim), index.stride(dim)});
  }
  const auto for_each_line = [&](const auto& visit) {
    parallel_for(lines.count(), ceil_div(kElementGrain, count), [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        const LoopNest::Offsets at = lines.offsets(line);
        visit(reinterpret_cast<T*>(out.bytes()) + at[0],
              reinterpret_cast<const T*>(source.bytes()) + at[1], index.data<int64_t>() + at[2]);
      }
    });
  };
  // First, since a call that fails must have written nothing.
  for_each_line([&, limit = out.size(task.dim)](T*, const T*, const int64_t* places) {
    require(all_below(places, index_step, count, limit), "an index is out of range");
  });
  for_each_line([&](T* to, const T* from, const int64_t* places) {
    // Copies, which a store of bytes cannot be taken to change.
    const int64_t n = count, to_step = out_step, from_step = source_step, step = index_step;
    if (to_step == 1 && from_step == 1 && step == 1) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < n; ++i) to[places[i]] = from[i];
    } else {
      for (int64_t i = 0; i < n; ++i) to[places[i * step] * to_step] = from[i * from_step];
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
