#include <cstring>

#include "core/parallel.h"
#include "cpu/convolution/algorithms.h"
#include "cpu/convolution/patches.h"
#include "cpu/convolution/tap_planes.h"
#include "cpu/gemm/gemm.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

// A batch is one group of one image, a row is a filter, and a column is an output position.
template <class T>
class PatchGemm final : public Gemm<T> {
  using V = Vec<T>;
  static constexpr int kHalf = V::kLanes / 2, kQuarter = (V::kLanes + 3) / 4;

 public:
  explicit PatchGemm(const PatchConvolution<T>& task)
      : Gemm<T>({task.images * task.groups, task.out.size(1) / task.groups,
                 task.out.size(2) * task.out.size(3), std::ssize(task.patches.offsets)}),
        task_(task) {}

  typename Gemm<T>::Matrices matrices(int64_t batch) const override {
    const int64_t filter = batch % task_.groups * this->shape.rows;
    const Tensor& out = task_.out;
    const int64_t image_offset = (task_.first_image + batch / task_.groups) * out.stride(0);
    const int64_t position_stride = out.stride(out.size(3) > 1 ? 3 : 2);
    return {Tile::of(task_.weight, 0, this->shape.depth, 1).at(filter, 0),
            Tile::of(out, image_offset, out.stride(1), position_stride).at(filter, 0),
            Addend<T>{task_.bias, 1, true}.at(filter, 0)};
  }

  void pack(T* panels, int64_t batch, int64_t first_k, int64_t depth, int64_t first_col,
            int64_t cols) const override {
    const int64_t out_width = task_.out.size(3);
    const Patches<T>& patches = task_.patches;
    const T* const group = patches.planes + batch * task_.weight.size(1) * patches.channel_elements;
    const std::span offsets = patches.offsets.subspan(first_k, depth);
    for (int64_t col = 0; col < cols; col += kPanelCols<T>) {
      // A panel's row is put together from whole vectors. One starts wherever an output row does,
      // and overwrites what the vector before it carried too far.
      Move moves[kPanelCols<T>];
      int count = 0;
      const int64_t width = panel_width<T>(cols - col), used = std::min(width, cols - col);
      int64_t y = (first_col + col) / out_width, x = (first_col + col) % out_width;
      for (int64_t filled = 0; filled < used;) {
        moves[count++] = {filled, patches.line_starts[y] + x};
        const int64_t length = std::min<int64_t>(V::kLanes, out_width - x);
        filled += length;
        if ((x += length) == out_width) x = 0, ++y;
      }
      T* const panel = panels + col * depth;
      int lanes = V::kLanes;
      const auto pack_by = [&]<int Unrolled, int Lanes = V::kLanes>(int moved) {
        pack_panel<Unrolled, Lanes>(panel, width, group, offsets, moves, moved);
        lanes = Lanes;
      };
      switch (count) {
        case 1: pack_by.template operator()<1>(1); break;
        case 2: pack_by.template operator()<2>(2); break;
        case 3: pack_by.template operator()<3>(3); break;
        default:
          // For short lines, whole vectors would straddle cache lines only to be overwritten.
          if (out_width <= kQuarter) {
            pack_by.template operator()<4, kQuarter>(count);
          } else if (out_width <= kHalf) {
            pack_by.template operator()<4, kHalf>(count);
          } else {
            pack_by.template operator()<4>(count);
          }
      }
      // Padding must not be left to hold whatever was in the scratch memory.
      for (int64_t k = 0; moves[count - 1].to + lanes < width && k < depth; ++k) {
        std::fill(panel + k * width + used, panel + (k + 1) * width, 0);
      }
    }
  }

  void finish(int64_t batch, int64_t first_row, int64_t rows, int64_t first_col,
              int64_t cols) const override {
    finish_block(task_.epilogue, task_.out, task_.first_image + batch / task_.groups,
                 {first_col, cols, batch % task_.groups * this->shape.rows + first_row, rows});
  }

 private:
  struct Move {
    int64_t to, from;
  };

  // A move takes `Lanes` elements. The first `Unrolled` stay in registers.
  template <int Unrolled, int Lanes>
  [[gnu::flatten]] static void pack_panel(T* row, int64_t width, const T* group,
                                          std::span<const int64_t> offsets, const Move* moves,
                                          int count) {
    Move first[Unrolled];
    unrolled<Unrolled>([&](int i) { first[i] = moves[i]; });
    T last_row[kPanelCols<T> + V::kLanes] = {};  // It has no next row to run over into.
    T* const end = row + (offsets.size() - 1) * width;
    for (const int64_t offset : offsets) {
      if (row == end) row = last_row;
      const auto move = [&](const Move& m) {
        RawVector<T, Lanes> piece;
        std::memcpy(&piece, group + offset + m.from, sizeof(piece));
        std::memcpy(row + m.to, &piece, sizeof(piece));
      };
      prefetch(group + offset + first[0].from + 2 * kPanelCols<T>);
      unrolled<Unrolled>([&](int i) { move(first[i]); });
      if constexpr (Unrolled == 4) {
#pragma GCC unroll 4
        for (int i = Unrolled; i < count; ++i) move(moves[i]);
      }
      row += width;
    }
    std::copy_n(last_row, width, end);
  }

  const PatchConvolution<T>& task_;
};

}  // namespace

template <class T>
void multiply_patches(const PatchConvolution<T>& conv) {
  PatchGemm<T>(conv).run();
}

template <class T>
void convolve_as_matmul(const ConvolutionTask& task, const T* bias, const Epilogue& epilogue) {
  constexpr int64_t kElementsAtOnce = 1 << 20;  // Images are laid out a cacheful at a time.
  const TapPlanes layout(task, task.out.size(2));
  const int64_t images = task.input.size(0), channels = task.input.size(1);
  const int64_t image_elements = channels * layout.channel_elements;
  const int64_t at_once = std::clamp<int64_t>(kElementsAtOnce / image_elements, 1, images);
  const MatmulShape shape{images * task.groups, task.out.size(1) / task.groups,
                          task.out.size(2) * task.out.size(3),
                          task.weight.numel() / task.weight.size(0)};
  leave_to_bfloat16_hardware(task.out.dtype(), shape);

  const Tensor storage =
      Tensor::empty(task.out.device(), {at_once * image_elements + Vec<T>::kLanes}, dtype_of<T>);
  T* const planes = storage.data<T>();
  std::vector<int64_t> line_starts(task.out.size(2));
  for (int64_t y = 0; y < task.out.size(2); ++y) line_starts[y] = y * layout.pitch;
  const Patches<T> patches{planes, layout.channel_elements, layout.offsets, line_starts};
  for (int64_t first = 0; first < images; first += at_once) {
    const int64_t count = std::min(at_once, images - first);
    Vec<T>(0).store(planes + count * image_elements);
    parallel_for(count * channels, ceil_div(kElementGrain, layout.channel_elements),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) {
                     layout.fill(Tile::of(planes + i * layout.channel_elements),
                                 first + i / channels, i % channels, 0);
                   }
                 });
    multiply_patches<T>(
        {task.out, task.weight, task.groups, bias, epilogue, patches, first, count});
  }
}

template void multiply_patches(const PatchConvolution<float>&);
template void multiply_patches(const PatchConvolution<double>&);
template void convolve_as_matmul(const ConvolutionTask&, const float*, const Epilogue&);
template void convolve_as_matmul(const ConvolutionTask&, const double*, const Epilogue&);

}  // namespace rt::cpu::RT_ISA
