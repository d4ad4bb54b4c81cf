// Feeds any strides and dtypes to the loops, which know only whole vectors of one type.
#include "cpu/kernels/elementwise_loops.h"
#include "cpu/kernels/tile_walk.h"
#include "cpu/simd/vec.h"

namespace rt::cpu::RT_ISA {
namespace {

template <class T>
void inverse_squares(const Stream<T>* streams, int64_t rows, int64_t vectors) {
  const Stream<T> out = streams[0], base = streams[1];
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < vectors; ++i) {
      const auto x = Vec<T>::load(base.data + row * base.row_stride + i * base.step);
      (1 / (x * x)).store(out.data + row * out.row_stride + i * Vec<T>::kLanes);
    }
  }
}

// torch takes this power of a float or a double as 1 / (x * x), if the exponent is a number.
template <class T>
ElementwiseLoop<T> loop_of(const ElementwiseTask& task) {
  if constexpr (std::is_floating_point_v<T>) {
    if (task.op == ElementwiseOp::pow && !is_half(task.out.dtype()) && !task.inputs[1].tensor &&
        task.inputs[1].number.as<double>() == -2) {
      return inverse_squares<T>;
    }
  }
  return elementwise_loop<T>(task.op);
}

// Waking a thread takes a few microseconds, as do some hundreds of vectors of a math function.
template <class T>
int64_t grain_of(ElementwiseOp op) {
  using enum ElementwiseOp;
  constexpr ElementwiseOp kShort[] = {div,       reciprocal, frac,       lerp,
                                      addcmul,   addcdiv,    leaky_relu, hardsigmoid,
                                      hardswish, blend,      scale_shift};
  if (!is_costly(op) || std::ranges::count(kShort, op)) return 2 * kElementGrain;
  return std::max<int64_t>(kElementGrain / 2, 512 * Vec<T>::kLanes);
}

template <class T>
class Elementwise {
  static constexpr int kLanes = Vec<T>::kLanes;
  static constexpr int kMaxOperands = LoopNest::kMaxOperands;
  // The staged operands of a typical tile fit the L1 cache together.
  static constexpr int64_t kTileElements = 8192 / sizeof(T);
  using Staging = T[kMaxOperands][kTileElements];

 public:
  explicit Elementwise(const ElementwiseTask& task)
      : loop_(loop_of<T>(task)), count_(task.inputs.size() + 1) {
    require_supported(loop_, "the operation has no kernel for this dtype");
    tensors_[0] = &task.out;
    for (int i = 1; i < count_; ++i) {
      const Operand& input = task.inputs[i - 1];
      T value = input.number.as<T>();
      const bool constant = !input.tensor || input.tensor->numel() == 1;
      if (constant && input.tensor)
        copy_tile(Tile::of(&value), Tile::of(*input.tensor, 0, 0, 1), 1, 1);
      tensors_[i] = constant ? nullptr : input.tensor;
      in_place_ |= !constant && input.tensor->bytes() == task.out.bytes();
      Vec<T>(value).store(constants_[i]);
    }
  }

  void run(int64_t grain) {
    TileWalk walk(std::span(tensors_, count_), kTileElements);
    // Long runs of T stage at most one vector of each row, so their tiles can be larger.
    const auto is_of_t = [](const Tensor* tensor) {
      return !tensor || tensor->dtype() == lane_dtype<T>;
    };
    if (tensors_[0]->numel() > 16 * kTileElements && walk.has_runs_of(8 * kLanes) &&
        std::all_of(tensors_, tensors_ + count_, is_of_t)) {
      constexpr int kTilesPerWorker = 8;  // So that their shares come out even.
      const int64_t elements = tensors_[0]->numel();
      const int64_t share = elements / (kTilesPerWorker * worker_count(elements, grain));
      const int64_t size =
          std::bit_floor<uint64_t>(std::clamp(share, kTileElements, 8 * kTileElements));
      walk.set_tile(size, size);
    }
    walk.run(grain, [&](const Tile* tiles, int64_t rows, int64_t cols) {
      alignas(64) Staging staging;
      // A row's last vector may overlap the one before, unless that has replaced its operand.
      if (!in_place_ && cols >= kLanes) return run_rows(tiles, rows, cols, staging);
      const bool short_rows = cols < 2 * kLanes && rows > 1;
      const int64_t whole = short_rows ? 0 : cols / kLanes * kLanes;
      if (whole > 0) run_rows(tiles, rows, whole, staging);
      if (whole < cols) run_packed(tiles, rows, whole, cols - whole, staging);
    });
  }

 private:
  // Rows of at least a vector, read and written where they lie if an operand allows.
  void run_rows(const Tile* tiles, int64_t rows, int64_t cols, Staging& staging) {
    Stream<T> streams[kMaxOperands];
    for (int i = 0; i < count_; ++i) {
      const Tile& tile = tiles[i];
      if (!tensors_[i]) {
        streams[i] = {constants_[i], 0, 0};
      } else if (tile.has_rows_of<T>()) {
        streams[i] = {tile.as<T>(), tile.row_stride, kLanes};
      } else if (i == 0) {
        streams[i] = {staging[i], cols, kLanes};
      } else {
        // What repeats along a row or down the rows is staged only once.
        const int64_t width = tile.col_stride == 0 ? kLanes : cols;
        copy_tile(Tile::of(staging[i], width), tile, tile.row_stride == 0 ? 1 : rows, width);
        streams[i] = {staging[i], tile.row_stride == 0 ? 0 : width,
                      tile.col_stride == 0 ? 0 : kLanes};
      }
    }
    const bool output_is_staged = streams[0].data == staging[0];
    loop_(streams, rows, cols / kLanes);
    if (cols % kLanes != 0) {
      for (Stream<T>& stream : std::span(streams, count_))
        stream.data += stream.step ? cols - kLanes : 0;
      loop_(streams, rows, 1);
    }
    if (output_is_staged) copy_tile(tiles[0], Tile::of(staging[0], cols), rows, cols);
  }

  // Short rows and the ends of long ones, packed end to end and padded with ones: a safe operand.
  void run_packed(const Tile* tiles, int64_t rows, int64_t first, int64_t cols, Staging& staging) {
    const int64_t vectors = ceil_div(rows * cols, kLanes);
    Stream<T> streams[kMaxOperands];
    for (int i = 0; i < count_; ++i) {
      streams[i] = tensors_[i] ? Stream<T>{staging[i], 0, kLanes} : Stream<T>{constants_[i], 0, 0};
      if (i == 0 || !tensors_[i]) continue;
      Vec<T>(1).store(staging[i] + (vectors - 1) * kLanes);
      copy_tile(Tile::of(staging[i], cols), tiles[i].at(0, first), rows, cols);
    }
    loop_(streams, 1, vectors);
    copy_tile(tiles[0].at(0, first), Tile::of(staging[0], cols), rows, cols);
  }

  const ElementwiseLoop<T> loop_;
  const int count_;
  bool in_place_ = false;
  const Tensor* tensors_[kMaxOperands];  // Null for a constant.
  alignas(64) T constants_[kMaxOperands][kLanes];
};

// `neg` and `abs` only touch the sign bit, so a dense half type need not be widened. Tells if the
// task was one of those.
bool change_signs_of_halves(const ElementwiseTask& task) {
  using V = Vec<int16_t>;
  const bool negates = task.op == ElementwiseOp::neg;
  if ((!negates && task.op != ElementwiseOp::abs) || !is_half(task.out.dtype())) return false;
  const Tensor* const input = task.inputs[0].tensor;
  if (!input || input->dtype() != task.out.dtype() || input->shape() != task.out.shape() ||
      input->strides() != task.out.strides() || !input->is_dense()) {
    return false;
  }
  parallel_for(task.out.numel(), 4 * kElementGrain, [&](int64_t begin, int64_t end) {
    const int16_t* const x = reinterpret_cast<int16_t*>(input->bytes());
    int16_t* const y = reinterpret_cast<int16_t*>(task.out.bytes());
    const int16_t kept = negates ? -1 : INT16_MAX, flipped = negates ? INT16_MIN : 0;
    int64_t i = begin;
    for (; i + V::kLanes <= end; i += V::kLanes) ((V::load(x + i) & kept) ^ flipped).store(y + i);
    for (; i < end; ++i) y[i] = (x[i] & kept) ^ flipped;
  });
  return true;
}

}  // namespace

void VectorKernels::run(const ElementwiseTask& task) const {
  if (change_signs_of_halves(task)) return;
  with_lane_type(task.compute, [&]<class T> { Elementwise<T>(task).run(grain_of<T>(task.op)); });
}

}  // namespace rt::cpu::RT_ISA
