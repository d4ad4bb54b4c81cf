#include "cpu/convolution/tap_planes.h"

#include <cstring>

namespace rt::cpu::RT_ISA {
namespace {

// The part of 0 <= i < extent for which origin + i * stride lies in [0, size).
std::pair<int64_t, int64_t> inside(int64_t origin, int64_t stride, int64_t size, int64_t extent) {
  const int64_t first = origin < 0 ? ceil_div(-origin, stride) : 0;
  const int64_t end = origin < size ? std::min(extent, ceil_div(size - origin, stride)) : 0;
  return {first, std::max<int64_t>(end - first, 0)};
}

}  // namespace

TapPlanes::Axis TapPlanes::split(int64_t taps, int64_t stride, int64_t dilation, int64_t outputs) {
  Axis axis;
  for (int64_t tap = 0; tap < taps; ++tap) {
    const int64_t phase = tap * dilation % stride;
    const size_t index = std::ranges::find(axis.phases, phase) - axis.phases.begin();
    if (index == axis.phases.size()) axis.phases.push_back(phase);
    axis.tap_phase.push_back(index);
    axis.tap_shift.push_back(tap * dilation / stride);
  }
  axis.extent = outputs + axis.tap_shift.back();
  return axis;
}

TapPlanes::TapPlanes(const ConvolutionTask& task, int64_t out_rows)
    : task_(task),
      vertical_(split(task.weight.size(2), task.stride[0], task.dilation[0], out_rows)),
      horizontal_(split(task.weight.size(3), task.stride[1], task.dilation[1], task.out.size(3))) {
  // Between widely dilated taps lies padding that no output reads. In double, which cannot
  // overflow.
  const double laid_out = 1.0 * vertical_.extent * vertical_.phases.size() * horizontal_.extent *
                          horizontal_.phases.size();
  const double read = 1.0 * task.weight.size(2) * task.weight.size(3) * out_rows * task.out.size(3);
  require_worthwhile(laid_out <= std::max(16 * read, 0x1p20),
                     "the dilation is far larger than the image");

  pitch = horizontal_.extent;
  const int64_t plane = vertical_.extent * pitch, across = horizontal_.phases.size();
  channel_elements = plane * vertical_.phases.size() * across;
  const Dims& shape = task.weight.shape();
  const Dims& strides = task.weight.strides();
  offsets.resize(shape[1] * shape[2] * shape[3]);
  for (int64_t y = 0; y < shape[2]; ++y) {
    for (int64_t x = 0; x < shape[3]; ++x) {
      const int64_t tap = (vertical_.tap_phase[y] * across + horizontal_.tap_phase[x]) * plane +
                          vertical_.tap_shift[y] * pitch + horizontal_.tap_shift[x];
      for (int64_t channel = 0; channel < shape[1]; ++channel) {
        offsets[channel * strides[1] + y * strides[2] + x * strides[3]] =
            channel * channel_elements + tap;
      }
    }
  }
}

void TapPlanes::fill(const Tile& target, int64_t image, int64_t channel,
                     int64_t first_out_row) const {
  const Tensor& input = task_.input;
  const auto [stride_y, stride_x] = task_.stride;
  const Tile source = Tile::matrix(input, image * input.stride(0) + channel * input.stride(1));
  Tile plane{target.data, target.dtype, pitch, 1};
  for (int64_t phase_y : vertical_.phases) {
    const int64_t origin_y = first_out_row * stride_y + phase_y - task_.padding[0];
    const auto [y, rows] = inside(origin_y, stride_y, input.size(2), vertical_.extent);
    for (int64_t phase_x : horizontal_.phases) {
      const int64_t origin_x = phase_x - task_.padding[1];
      const auto [x, cols] = inside(origin_x, stride_x, input.size(3), pitch);
      if (rows < vertical_.extent || cols < pitch) {
        std::memset(plane.data, 0, vertical_.extent * pitch * size_of(plane.dtype));
      }
      Tile samples = source.at(origin_y + y * stride_y, origin_x + x * stride_x);
      samples.row_stride *= stride_y;
      samples.col_stride *= stride_x;
      copy_tile(plane.at(y, x), samples, rows, cols);
      plane = plane.at(vertical_.extent, 0);
    }
  }
}

}  // namespace rt::cpu::RT_ISA
