// Writes each line once. A line is the innermost padded dimension, with all that lies inside it.
#include <cstring>

#include "common/image_tasks.h"
#include "core/parallel.h"
#include "cpu/kernels/kernels.h"
#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {
namespace {

constexpr int64_t kOutside = -1;

// Where position `i` of the input, which may lie outside it, is read from.
RT_INLINE int64_t source_of(int64_t i, int64_t size, PadMode mode) {
  if (i >= 0 && i < size) return i;
  if (mode == PadMode::Constant) return kOutside;
  if (mode == PadMode::Reflect) return i < 0 ? -i : 2 * (size - 1) - i;
  if (mode == PadMode::Replicate) return i < 0 ? 0 : size - 1;
  return i < 0 ? i + size : i - size;
}

// Appends to a thread's part of the output. Lines are often short, so it moves whole vectors
// wherever what runs over is written again later.
template <class T>
struct Appender {
  static constexpr int kLanes = Vec<T>::kLanes;
  // The processor's own prefetching is put off by the borders.
  static constexpr int kAhead = 1024 / sizeof(T);

  RT_INLINE void fill(T value, int64_t count) {
    if (count + kLanes <= end - to) {
      for (int64_t i = 0; i < count; i += kLanes) Vec<T>(value).store(to + i);
    } else {
      std::fill_n(to, count, value);
    }
    to += count;
  }

  RT_INLINE void copy(const T* from, int64_t count) {
    if (count + kLanes <= std::min(end - to, input_end - from)) {
      for (int64_t i = 0; i < count; i += kLanes) {
        __builtin_prefetch(from + i + kAhead), __builtin_prefetch(to + i + kAhead, 1);
        Vec<T>::load(from + i).store(to + i);
      }
    } else {
      std::copy_n(from, count, to);
    }
    to += count;
  }

  RT_INLINE void gather(const T* from, int64_t at, int64_t step, int64_t count) {
    for (T* const last = to + count; to != last; at += step) {
      *to++ = from[at];
      asm("" : "+r"(at));  // A border is too short to pay for a vectorized loop's checks.
    }
  }

  T* to;
  const T *end, *input_end;
};

// T is any type of the elements' size. The tensors have at least two dimensions.
template <class T>
void pad(const PadTask& task, const std::byte* element) {
  constexpr int64_t kLongLine = 512;
  const Dims &in = task.input.shape(), &out = task.out.shape();
  const Dims strides = contiguous_strides(in);
  int last = out.size() - 1;
  while (last > 1 && out[last] == in[last] && task.before[last] == 0 &&
         strides[last - 1] < kLongLine) {
    --last;
  }
  T value;
  std::memcpy(&value, element, sizeof(T));
  const T* const input = reinterpret_cast<const T*>(task.input.bytes());
  T* const output = reinterpret_cast<T*>(task.out.bytes());

  const int64_t length = out[last] * strides[last];
  const int64_t grain = ceil_div(2 * kElementGrain, std::max<int64_t>(length, 16));
  parallel_for(out.slice(0, last).product(), grain, [&, value](int64_t line, int64_t end) {
    const PadMode mode = task.mode;
    const int64_t inner = strides[last], width = out[last], size = in[last];
    const int64_t height = out[last - 1], rows = in[last - 1];
    const int64_t before = task.before[last], above = task.before[last - 1];
    const int64_t first = std::max<int64_t>(before, 0), stop = std::min(before + size, width);
    Appender<T> appender{output + line * length, output + end * length, input + in.product()};
    // Every line's border reads the same places, which are a constant step apart.
    const int64_t step = mode == PadMode::Reflect ? -inner : mode == PadMode::Circular ? inner : 0;
    const int64_t left = source_of(-before, size, mode) * inner;
    const int64_t right = source_of(stop - before, size, mode) * inner;
    const auto border = [&](const T* from, int64_t at, int64_t count)
                            __attribute__((always_inline)) {
                              if (mode == PadMode::Constant)
                                return appender.fill(value, count * inner);
                              if (inner == 1) return appender.gather(from, at, step, count);
                              for (int64_t i = 0; i < count; ++i)
                                appender.copy(from + at + i * step, inner);
                            };
    for (int64_t plane = line / height, y = line % height; line < end; ++plane, y = 0) {
      int64_t offset = 0;
      for (int64_t dim = last - 2, rest = plane; dim >= 0 && offset != kOutside; --dim) {
        const int64_t i = source_of(rest % out[dim] - task.before[dim], in[dim], mode);
        offset = i == kOutside ? kOutside : offset + i * strides[dim];
        rest /= out[dim];
      }
      for (; y < height && line < end; ++y, ++line) {
        const int64_t row = source_of(y - above, rows, mode);
        if (offset == kOutside || row == kOutside) {
          appender.fill(value, width * inner);
          continue;
        }
        const T* const from = input + offset + row * size * inner;
        border(from, left, first);
        appender.copy(from + (first - before) * inner, (stop - first) * inner);
        border(from, right, width - stop);
      }
    }
  });
}

}  // namespace

void VectorKernels::run(const PadTask& task) const {
  if (task.out.rank() == 1) {
    return run(PadTask{task.out.unsqueeze(0),
                       task.input.unsqueeze(0),
                       {0, task.before[0]},
                       task.mode,
                       task.value});
  }
  alignas(8) std::byte element[8];
  with_type(task.out.dtype(), [&]<class T> { new (element) T(task.value.as<T>()); });
  switch (size_of(task.out.dtype())) {
    case 1: return pad<uint8_t>(task, element);
    case 2: return pad<int16_t>(task, element);
    case 4: return pad<int32_t>(task, element);
    default: return pad<int64_t>(task, element);
  }
}

}  // namespace rt::cpu::RT_ISA
