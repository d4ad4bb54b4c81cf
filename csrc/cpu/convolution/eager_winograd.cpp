// Winograd's method on filters that were not packed beforehand. A large input uses each weight so
// often that transforming them in every call pays.
//
// In a volume it runs across the height and the width. With the slices of a pixel next to each
// other, the taps along the depth are further channels, and each output slice is an image.
#include "core/parallel.h"
#include "cpu/convolution/filters.h"
#include "cpu/convolution/volumes.h"
#include "cpu/convolution/winograd.h"
#include "cpu/kernels/staging.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

using V = Vec<float>;

// Smaller squares save too little to pay for the filters' transform.
constexpr int kOutputs = 4, kSide = kOutputs + 2, kPoints = kSide * kSide;

bool suits(const VolumeConvolutionTask& task) {
  const Dims& shape = task.weight.shape();
  return task.out.dtype() == DType::Float32 && task.input.dtype() == DType::Float32 &&
         task.groups == 1 && shape[3] == 3 && shape[4] == 3 &&
         task.dilation == AxisTriple{1, 1, 1} && task.stride[0] <= shape[2] &&
         task.stride[1] == 1 && task.stride[2] == 1 && shape[0] % kPackedCols == 0 &&
         shape[1] * shape[2] % kPackedCols == 0;
}

bool is_cheaper(const Dims& out, int64_t channels) {
  const double positions = 1.0 * out[2] * out[3] * out[4], values = 1.0 / channels + 1.0 / out[1];
  const double squares = 1.0 * out[2] * ceil_div(out[3], kOutputs) * ceil_div(out[4], kOutputs);
  const double cost = kPoints * squares * (kProductCost + kTransformCost * values) +
                      (kPoints + 9) * kAheadCost + positions * kLayoutCost * values;
  return cost < 9 * positions * kMargin;
}

// What `count` output slices read of [channels, depth, height, width], from `first` on, as
// overlapping channels-last images.
Tensor stack_slices(const VolumeConvolutionTask& task, const Tensor& input, int64_t first,
                    int64_t count) {
  const Dims& in = input.shape();
  const int64_t taps = task.weight.size(2), step = task.stride[0];
  const int64_t origin = first * step - task.padding[0], slices = (count - 1) * step + taps;
  const int64_t begin = std::clamp<int64_t>(-origin, 0, slices);
  const int64_t end = std::clamp<int64_t>(in[1] - origin, begin, slices);
  if (taps == 1 && end - begin == slices && input.stride(0) == 1)
    return input.narrow(1, origin, slices).transpose(0, 1);

  const Dims shape{in[0], slices, in[2], in[3]};
  const Dims strides = dense_strides(shape, taps == 1 ? Dims{0, 3, 2, 1} : Dims{0, 1, 3, 2});
  const Tensor stack = Tensor::empty(input.device(), shape, strides, DType::Float32);
  launch(CopyTask{stack.narrow(1, 0, begin), 0.0});
  launch(CopyTask{stack.narrow(1, end, slices - end), 0.0});
  if (end > begin) {
    launch(CopyTask{stack.narrow(1, begin, end - begin),
                    input.narrow(1, origin + begin, end - begin)});
  }
  return stack.as_strided({count, taps * in[0], in[2], in[3]},
                          {step * strides[1], 1, strides[2], strides[3]});
}

struct Part {
  int64_t volume, first_slice, slices, first_row, rows;

  // As images.
  Tensor of(const Tensor& volumes) const {
    return volumes.select(0, volume)
        .narrow(1, first_slice, slices)
        .narrow(2, first_row, rows)
        .transpose(0, 1);
  }
};

void convolve_part(const VolumeConvolutionTask& task, const Part& part, const Tensor& packed,
                   const float* bias) {
  const int64_t origin = part.first_row - task.padding[1], height = task.input.size(3);
  const int64_t top = std::clamp<int64_t>(origin, 0, height - 1);
  const int64_t bottom = std::clamp<int64_t>(origin + part.rows + 2, top + 1, height);
  const Tensor input = task.input.select(0, part.volume).narrow(2, top, bottom - top);
  const Tensor out = part.of(task.out);
  const bool in_place = out.stride(1) == 1 && out.stride(3) == out.size(1) &&
                        out.stride(2) == out.size(3) * out.size(1);
  const Tensor sums = in_place ? out
                               : Tensor::empty(out.device(), out.shape(),
                                               channels_last_strides(out.shape()), DType::Float32);
  const Tensor images = stack_slices(task, input, part.first_slice, part.slices);
  convolve_by_winograd({sums, images, packed, {1, 1}, {top - origin, task.padding[2]}, {1, 1}, {}},
                       bias);
  if (!in_place) launch(CopyTask{out, sums});
  const Tensor* residual = task.epilogue.residual;
  finish_images(task.epilogue, out, residual ? part.of(*residual) : Tensor());
}

}  // namespace

Tensor transform_filters(const Tensor& weight) {
  const Dims &shape = weight.shape(), &strides = weight.strides();
  const int64_t panels = shape[0] / kPackedCols, channels = shape[2] * shape[1];
  const int64_t depth = 9 * channels, panel_elements = channels * kPackedCols;
  const Tensor packed =
      Tensor::empty(weight.device(), {kPoints + 9, panels, channels, kPackedCols}, DType::Float32);
  const int64_t plane = panels * panel_elements;
  std::atomic<bool> is_tame = true, has_fractions = false;
  parallel_for(
      panels, ceil_div(kElementGrain, depth * kPackedCols), [&](int64_t panel, int64_t end) {
        const Scratch<float> taps(depth * kPackedCols);
        typename V::Mask wild{}, fractional{};
        for (; panel < end; ++panel) {
          copy_tile(Tile::of(taps.data(), kPackedCols),
                    Tile::of(weight, panel * kPackedCols * depth, 1, depth), depth, kPackedCols);
          float* const points = packed.data<float>() + panel * panel_elements;
          float* const plain = packed.data<float>() + kPoints * plane + panel * 9 * panel_elements;
          for (int64_t at = 0; at < panel_elements; at += V::kLanes) {
            const int64_t channel = at / kPackedCols;
            const int64_t k = channel / shape[1] * strides[2] + channel % shape[1] * strides[1];
            std::array<V, kSide> rows[3];
            for (int y = 0; y < 3; ++y) {
              V row[3];
              for (int x = 0; x < 3; ++x) {
                const int64_t tap = k + y * strides[3] + x * strides[4];
                row[x] = V::load(&taps[tap * kPackedCols + at % kPackedCols]);
                row[x].store(plain + (y * 3 + x) * panel_elements + at);
                wild = wild | !(abs(row[x]) < kLargestWinogradTap);
                fractional = fractional | (rint(row[x]) != row[x]);
              }
              rows[y] = transform_taps<kOutputs>(row[0], row[1], row[2]);
            }
            for (int x = 0; x < kSide; ++x) {
              const auto column = transform_taps<kOutputs>(rows[0][x], rows[1][x], rows[2][x]);
              for (int y = 0; y < kSide; ++y)
                column[y].store(points + (y * kSide + x) * plane + at);
            }
          }
        }
        if (any(wild)) is_tame = false;
        if (any(fractional)) has_fractions = true;
      });
  return is_tame && has_fractions ? packed : Tensor();
}

Method cheapest_method(const ConvolutionTask& task) {
  const Dims &shape = task.weight.shape(), &out = task.out.shape();
  if (shape[2] != 3 || shape[3] != 3 || task.groups != 1 || task.stride != AxisPair{1, 1} ||
      task.dilation != AxisPair{1, 1} || shape[0] % kPackedCols || shape[1] % kPackedCols) {
    return Method::Direct;
  }
  const auto squares = [&](int side) {
    return 1.0 * out[0] * ceil_div(out[2], side) * ceil_div(out[3], side);
  };
  const bool in_place = is_channels_last(task.out);
  const double values = 1.0 / shape[1] + 1.0 / shape[0];
  const double point = kProductCost + kTransformCost * values;
  const double layout = in_place ? 0 : squares(1) * kLayoutCost * values;
  const auto within_cache = [&](int side) {
    const double transforms = std::ceil(squares(side) / kMostSquares);
    return (side + 2) * (side + 2) * (squares(side) * point + transforms * kWeightCost);
  };
  const double costs[] = {9 * (squares(1) + 2 * kWeightCost) * kMargin - layout, within_cache(2),
                          within_cache(4),
                          kPoints * squares(kOutputs) * point + (kPoints + 9) * kAheadCost};
  const Method cheapest = Method(std::ranges::min_element(costs) - costs);
  // Large images of other layouts are better copied in parts, as volumes are.
  return cheapest == Method::TransformedAhead && !in_place ? Method::Direct : cheapest;
}

bool convolve_volume_by_winograd(const VolumeConvolutionTask& task, const float* bias) {
  if (!suits(task)) return false;
  const Dims& shape = task.out.shape();
  if (!is_cheaper(shape, task.weight.size(1) * task.weight.size(2))) return false;
  const Tensor packed = transform_filters(task.weight);
  if (!packed.defined()) return false;

  // The copies of a part stay in the cache, but each part copies its neighbours' edges again.
  constexpr int64_t kPartElements = 1 << 20, kFewestRows = 16;
  const int64_t line = std::max(shape[1], task.input.size(1)) * shape[4];
  const int64_t fewest_slices = task.weight.size(2) > 1 ? 4 : 1;
  const int64_t rounds =
      ceil_div(shape[2], std::max(kPartElements / (line * shape[3]), fewest_slices));
  const int64_t slices = ceil_div(shape[2], rounds);
  const int64_t bands = ceil_div(shape[3], std::max(kPartElements / (line * slices), kFewestRows));
  const int64_t rows = round_up(ceil_div(shape[3], bands), kOutputs);
  for (int64_t volume = 0; volume < shape[0]; ++volume) {
    for (int64_t z = 0; z < shape[2]; z += slices) {
      for (int64_t y = 0; y < shape[3]; y += rows) {
        const Part part{volume, z, std::min(slices, shape[2] - z), y, std::min(rows, shape[3] - y)};
        convolve_part(task, part, packed, bias);
      }
    }
  }
  return true;
}

bool convolve_images_by_winograd(const ConvolutionTask& task, const float* bias,
                                 Epilogue epilogue) {
  if (task.weight.size(2) != 3 || task.weight.size(3) != 3) return false;
  const auto as_slices = [](const Tensor& images) { return images.transpose(0, 1).unsqueeze(0); };
  const auto with_depth = [](int64_t depth, AxisPair axes) {
    return AxisTriple{depth, axes[0], axes[1]};
  };
  const Tensor residual = epilogue.residual ? as_slices(*epilogue.residual) : Tensor();
  if (epilogue.residual) epilogue.residual = &residual;
  return convolve_volume_by_winograd(
      {as_slices(task.out), as_slices(task.input), task.weight.unsqueeze(2), nullptr,
       with_depth(1, task.stride), with_depth(0, task.padding), with_depth(1, task.dilation),
       task.groups, epilogue},
      bias);
}

}  // namespace rt::cpu::RT_ISA
