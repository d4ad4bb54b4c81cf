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
      for (int64_t i = 0; i < count; i += kLanes) Vec<T>::load(from + i).store(to + i);
    } else {
      std::copy_n(from, count, to);
    }
    to += count;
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
    const auto border = [&](const T* from, int64_t x,
                            int64_t until) __attribute__((always_inline)) {
      if (mode == PadMode::Constant) return appender.fill(value, (until - x) * inner);
      for (; x < until; ++x) {
        const T* const source = from + source_of(x - before, size, mode) * inner;
        inner == 1 ? void(*appender.to++ = *source) : appender.copy(source, inner);
      }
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
        border(from, 0, first);
        appender.copy(from + (first - before) * inner, (stop - first) * inner);
        border(from, stop, width);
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
