#include <cstring>

#include "common/loop_nest.h"
#include "core/parallel.h"
#include "cpu/kernels/tile.h"

namespace rt::cpu::RT_ISA {
namespace {

enum { kOut, kInput, kIndex };

[[gnu::always_inline]] inline int64_t checked(int64_t index, uint64_t limit) {
  require(static_cast<uint64_t>(index) < limit, "an index is out of range");
  return index;
}

// From `Piece` to twice as many bytes, as two moves that may overlap.
template <int Piece>
RT_INLINE void copy_short(std::byte* to, const std::byte* from, int64_t bytes) {
  std::memcpy(to, from, Piece);
  std::memcpy(to + bytes - Piece, from + bytes - Piece, Piece);
}

// Two loops of a gather, the inner one first.
template <class T>
struct Block {
  T* to;
  const T* from;
  const int64_t* index;
  LoopNest::Loop inner, outer;
  int64_t indexed_stride;
  uint64_t limit;

  // Calls `run(to, from, index)` for each step of the outer loop.
  template <class Run>
  RT_INLINE void for_each_run(const Run& run) {
    for (int64_t i = 0; i < outer.size; ++i) {
      run(to + i * outer.stride[kOut], from + i * outer.stride[kInput],
          index + i * outer.stride[kIndex]);
    }
  }
};

// Each index names a contiguous slice.
template <class T>
[[gnu::noinline, gnu::flatten]] void copy_slices(Block<T> given) {
  Block<T> block = given;  // A local, which no store can change.
  const int64_t bytes = block.inner.size * sizeof(T);
  const auto copy_with = [&](auto copy) {
    block.for_each_run([&](T* to, const T* from, const int64_t* index) {
      from += checked(*index, block.limit) * block.indexed_stride;
      copy(reinterpret_cast<std::byte*>(to), reinterpret_cast<const std::byte*>(from), bytes);
    });
  };
  if (bytes < 4 || bytes > 128) return copy_with([](auto... all) { std::memcpy(all...); });
  if (bytes <= 8) return copy_with([](auto... all) { copy_short<4>(all...); });
  if (bytes <= 16) return copy_with([](auto... all) { copy_short<8>(all...); });
  if (bytes <= 32) return copy_with([](auto... all) { copy_short<16>(all...); });
  if (bytes <= 64) return copy_with([](auto... all) { copy_short<32>(all...); });
  copy_with([](auto... all) { copy_short<64>(all...); });
}

template <class T>
[[gnu::noinline, gnu::flatten]] void copy_elements(Block<T> given) {
  if (given.inner.size < 8 && given.outer.size > given.inner.size)
    std::swap(given.inner, given.outer);
  Block<T> block = given;
  const int64_t count = block.inner.size, indexed_stride = block.indexed_stride;
  const int64_t out_step = block.inner.stride[kOut], input_step = block.inner.stride[kInput];
  const int64_t index_step = block.inner.stride[kIndex];
  const uint64_t limit = block.limit;
  if (index_step == 1 && input_step == 0 && out_step == 1 && indexed_stride == 1) {
    return block.for_each_run([&](T* to, const T* from, const int64_t* index) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) to[i] = from[checked(index[i], limit)];
    });
  }
  if (index_step == 0) {
    return block.for_each_run([&](T* to, const T* from, const int64_t* index) {
      from += checked(*index, limit) * indexed_stride;
#pragma GCC unroll 8
      for (int64_t i = 0; i < count; ++i) to[i * out_step] = from[i * input_step];
    });
  }
  block.for_each_run([&](T* to, const T* from, const int64_t* index) {
#pragma GCC unroll 2
    for (int64_t i = count; i > 0; --i, to += out_step, from += input_step, index += index_step) {
      *to = from[checked(*index, limit) * indexed_stride];
    }
  });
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

  // A block is whole runs of the innermost loop that fit the L1 cache, or a piece of a long run.
  constexpr int64_t kBlock = 2048;
  for (int level = 2; level < nest.depth() && nest[0].size * nest[1].size < 32; ++level) {
    if (nest[level].size > nest[1].size) nest.swap(1, level);
  }
  const LoopNest::Loop &inner = nest[0], &outer = nest[1];
  const int64_t cols = std::min(inner.size, kBlock), rows = std::min(outer.size, kBlock / cols);
  const int64_t across = ceil_div(inner.size, cols), down = ceil_div(outer.size, rows);
  const bool in_slices =
      inner.stride[kIndex] == 0 && inner.stride[kInput] == 1 && inner.stride[kOut] == 1;
  const int64_t* const indices = task.index.data<int64_t>();
  const int64_t grain = ceil_div(kElementGrain, rows * cols);
  parallel_for(across * down * nest.count(2), grain, [&](int64_t begin, int64_t end) {
    int64_t col = begin % across * cols, row = begin / across % down * rows;
    int64_t plane = begin / across / down;
    for (LoopNest::Offsets base = nest.offsets(plane, 2); begin < end; ++begin) {
      const auto at = [&](int i) {
        return base[i] + row * outer.stride[i] + col * inner.stride[i];
      };
      const Block<T> block{reinterpret_cast<T*>(task.out.bytes()) + at(kOut),
                           reinterpret_cast<T*>(input.bytes()) + at(kInput),
                           indices + at(kIndex),
                           {std::min(cols, inner.size - col), inner.stride},
                           {std::min(rows, outer.size - row), outer.stride},
                           indexed_stride,
                           limit};
      in_slices ? copy_slices(block) : copy_elements(block);
      if ((col += cols) < inner.size) continue;
      col = 0;
      if ((row += rows) < outer.size) continue;
      row = 0;
      base = nest.offsets(++plane, 2);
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

}  // namespace rt::cpu::RT_ISA
