#include "core/parallel.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/moments.h"
#include "cpu/kernels/row_pieces.h"

namespace rt::cpu::RT_ISA {
namespace {

// A contiguous tensor as an array of T, or null.
template <class T>
class Parameter {
 public:
  explicit Parameter(const Tensor* tensor)
      : copy_(tensor && tensor->dtype() != dtype_of<T> ? tensor->numel() : 0),
        data_(tensor ? row_of(Tile::of(*tensor, 0, 0, 1), tensor->numel(), copy_.data())
                     : nullptr) {}

  const T* from(int64_t first) const { return data_ ? data_ + first : nullptr; }

 private:
  const Scratch<T> copy_;
  const T* const data_;
};

// The last step of a norm: subtracts and multiplies, with the weight and the bias.
template <class T>
class Rescaler {
  using V = Vec<T>;

 public:
  explicit Rescaler(const NormTask& task) : weights_(task.weight), biases_(task.bias) {
    const Tensor* parameter = task.weight ? task.weight : task.bias;
    if (!parameter || parameter->rank() == 1) return;
    groups_ = parameter->size(0);
    channels_ = parameter->size(1);
    positions_ = task.input.size(1) / channels_;
  }

  void operator()(T* y, const T* x, const RowPiece& piece, T mean, T scale) const {
    const int64_t group = groups_ > 1 ? piece.row % groups_ * channels_ : 0;
    const T *weight = weights_.from(group), *bias = biases_.from(group);
    const int64_t count = piece.count;
    const auto normalized = [&](V value) { return (value - mean) * scale; };
    if (positions_ > 1) {
      for (int64_t at = 0, channel = piece.first / positions_; at < count; ++channel) {
        const int64_t end = std::min(count, (channel + 1) * positions_ - piece.first);
        const V w = weight ? weight[channel] : 1, b = bias ? bias[channel] : 0;
        map_row(y + at, end - at, [&](V v) { return fma(normalized(v), w, b); }, x + at);
        at = end;
      }
    } else if (weight && bias) {
      map_row(
          y, count, [&](V v, V w, V b) { return fma(normalized(v), w, b); }, x,
          weight + piece.first, bias + piece.first);
    } else if (weight) {
      map_row(y, count, [&](V v, V w) { return normalized(v) * w; }, x, weight + piece.first);
    } else if (bias) {
      map_row(y, count, [&](V v, V b) { return normalized(v) + b; }, x, bias + piece.first);
    } else {
      map_row(y, count, normalized, x);
    }
  }

 private:
  const Parameter<T> weights_, biases_;
  int64_t groups_ = 1, channels_ = 0, positions_ = 1;
};

template <class T>
void normalize(const NormTask& task) {
  const RowPieces<T> pieces(task.input, kElementGrain);
  const Rescaler<T> rescale(task);
  if (pieces.are_whole_rows()) {
    return pieces.map(task.out, [&](T* y, const T* x, const RowPiece& row) {
      const auto [mean, scale] = row_statistics<T>(x, row.count, task.centered, task.epsilon);
      rescale(y, x, row, mean, scale);
    });
  }
  const std::vector<Moments> rows = pieces.summarize([&](const T* x, int64_t count) {
    const auto [mean, squares] = row_moments(x, count, task.centered);
    return Moments{double(count), mean, squares};
  });
  pieces.map(task.out, [&](T* y, const T* x, const RowPiece& piece) {
    const Moments& row = rows[piece.row];
    rescale(y, x, piece, row.mean, row.scale(task.epsilon));
  });
}

}  // namespace

void VectorKernels::run(const NormTask& task) const {
  if (task.input.rank() == 4) return normalize_channels_last(task);
  with_float_type(task.out.dtype(), [&]<class T> { normalize<T>(task); });
}

}  // namespace rt::cpu::RT_ISA
