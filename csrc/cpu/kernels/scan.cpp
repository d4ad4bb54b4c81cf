// Running sums and products, carried in double or int64 as torch carries them.
#include <functional>

#include "cpu/kernels/strips.h"
#include "cpu/kernels/tile.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int64_t kBlock = 1024;

// Whether a whole block is float32 zeros, as most of a filtered distribution is.
bool is_all_zeros(const Tile& block) {
  if (!block.has_rows_of<float>()) return false;
  for (int64_t i = 0; i < kBlock; i += Vec<float>::kLanes) {
    if (any(Vec<float>::load(block.as<float>() + i) != 0)) return false;
  }
  return true;
}

// With `regroup`, four elements are combined with each other first, which takes them off the chain
// of dependent steps. That is invisible only if the output is narrower than T, or exact.
template <class T, class Combine>
void scan_row(const Tile& out, const Tile& input, int64_t count, T total, bool regroup) {
  constexpr Combine combine;
  alignas(64) T staging[kBlock];
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t length = std::min(kBlock, count - first);
    if (std::is_same_v<Combine, std::plus<>> && length == kBlock && out.has_rows_of<float>() &&
        is_all_zeros(input.at(0, first))) {
      const float sum = total;
      copy_tile(out.at(0, first), Tile::of(&sum, 0, 0), 1, length);
      continue;
    }
    const T* x = row_of(input.at(0, first), length, staging);
    T* y = out.has_rows_of<T>() ? out.as<T>() + first : staging;
    int64_t i = 0;
    for (; regroup && i + 4 <= length; i += 4) {
      const T a = x[i], b = combine(a, x[i + 1]), c = combine(b, x[i + 2]),
              d = combine(c, x[i + 3]);
      y[i] = combine(total, a);
      y[i + 1] = combine(total, b);
      y[i + 2] = combine(total, c);
      y[i + 3] = total = combine(total, d);
    }
    for (; i < length; ++i) y[i] = total = combine(total, x[i]);
    if (y == staging) copy_tile(out.at(0, first), Tile::of(staging), 1, length);
  }
}

template <class T, class Combine>
void scan_columns(const Tile& out, const Tile& input, int64_t rows, int64_t cols, T identity) {
  using V = Vec<T>;
  alignas(64) T totals[kBlock], x[kBlock];
  const int64_t padded = round_up(cols, V::kLanes), at_once = std::min(rows, kBlock / padded);
  std::fill_n(totals, padded, identity);
  if (cols < padded) std::fill_n(x, at_once * padded, identity);
  for (int64_t row = 0; row < rows; row += at_once) {
    const int64_t count = std::min(at_once, rows - row);
    copy_tile(Tile::of(x, padded), input.at(row, 0), count, cols);
    for (int64_t i = 0; i < cols; i += V::kLanes) {
      V total = V::load(totals + i);
      for (T* at = x + i; at < x + count * padded; at += padded) {
        (total = Combine{}(total, V::load(at))).store(at);
      }
      total.store(totals + i);
    }
    copy_tile(out.at(row, 0), Tile::of(x, padded), count, cols);
  }
}

// For [n, inner] matrices so small that several are staged at once.
template <class T, class Combine>
void scan_small(const ScanTask& task, T identity) {
  const int64_t inner = task.input.size(2), size = task.input.size(1) * inner;
  const int64_t at_once = kBlock / size;
  parallel_for(task.input.size(0), kElementGrain / size,
               [&, inner, size](int64_t begin, int64_t end) {
                 alignas(64) T x[kBlock];
                 for (; begin < end; begin += at_once) {
                   const int64_t length = std::min(at_once, end - begin) * size;
                   copy_tile(Tile::of(x), Tile::of(task.input, begin * size, 0, 1), 1, length);
                   // A short row's steps are taken for all rows in turn, and none waits for the one
                   // before.
                   for (int64_t i = 0; i < size; ++i) {
                     if (i < inner) {
                       for (T* at = x + i; at < x + length; at += size)
                         *at = Combine{}(identity, *at);
                     } else {
#pragma GCC unroll 4
                       for (T* at = x + i; at < x + length; at += size)
                         *at = Combine{}(at[-inner], *at);
                     }
                   }
                   copy_tile(Tile::of(task.out, begin * size, 0, 1), Tile::of(x), 1, length);
                 }
               });
}

template <class T, class Combine>
void scan(const ScanTask& task, T identity) {
  const int64_t count = task.input.size(1);
  if (count * task.input.size(2) <= kBlock / 8) return scan_small<T, Combine>(task, identity);
  const int64_t width = task.input.size(2), groups = task.input.size(0);
  const int64_t strip = width < 3 ? 1 : strip_width(groups, count, width, kBlock / 4);
  const int64_t strips = ceil_div(width, strip);
  parallel_for(groups * strips, kElementGrain / (count * strip), [&](int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t first = job % strips * strip;
      const auto tile = [&](const Tensor& tensor) {
        return Tile::of(tensor, job / strips * tensor.stride(0), tensor.stride(1), tensor.stride(2))
            .at(0, first);
      };
      if (strip == 1) {
        scan_row<T, Combine>(tile(task.out).transposed(), tile(task.input).transposed(), count,
                             identity, task.out.dtype() != DType::Float64);
      } else {
        scan_columns<T, Combine>(tile(task.out), tile(task.input), count,
                                 std::min(strip, width - first), identity);
      }
    }
  });
}

template <class T>
void scan(const ScanTask& task) {
  if (task.op == ReduceOp::Sum) return scan<T, std::plus<>>(task, 0);
  scan<T, std::multiplies<>>(task, 1);
}

}  // namespace

void VectorKernels::run(const ScanTask& task) const {
  is_float(task.out.dtype()) ? scan<double>(task) : scan<int64_t>(task);
}

}  // namespace rt::cpu::RT_ISA
