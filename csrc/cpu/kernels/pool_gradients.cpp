// Pooling in training: maxima with their places, and the way back.
#include "common/image_gradient_tasks.h"
#include "core/parallel.h"
#include "cpu/caches.h"
#include "cpu/kernels/tile.h"
#include "cpu/scratch.h"
#include "cpu/simd/instructions.h"

namespace rt::cpu::RT_ISA {
namespace {

using V = Vec<float>;
using Places = Vec<int32_t>;
constexpr int64_t kLanes = V::kLanes;

// Dense tensors as [planes][positions][depth]: a plane is a channel, or a channels-last image.
struct Planes {
  Planes(const Tensor& input, const Tensor& out)
      : depth(input.is_contiguous() && out.is_contiguous() ? 1 : input.size(1)),
        count(input.size(0) * input.size(1) / depth),
        inputs(input.numel() / count / depth),
        outputs(out.numel() / count / depth),
        height(input.size(3)),
        width(input.size(4)) {}

  int64_t depth, count, inputs, outputs, height, width;
};

// Lines of the output, counted through all its slices.
struct Band {
  int64_t first, end;
};

// The input positions from the first to the last that a band reads.
Band positions_under(const PoolIndicesTask& task, const Planes& planes, Band band) {
  const auto& [zs, ys, xs] = task.windows;
  int64_t first = INT64_MAX, last = 0;
  for (int64_t line = band.first; line < band.end; ++line) {
    const PoolWindow &z = zs[line / ys.size()], &y = ys[line % ys.size()];
    first = std::min(first, z.first * planes.height + y.first);
    last = std::max(last, (z.first + (z.count - 1) * task.dilation[0]) * planes.height + y.first +
                              (y.count - 1) * task.dilation[1]);
  }
  return {first * planes.width, (last + 1) * planes.width};
}

// Positions have `depth` channels, a vector's worth or more. `input` begins at the position
// `origin`.
void find_maxima(const PoolIndicesTask& task, const Planes& planes, Band band, int64_t depth,
                 const float* input, int64_t origin, float* out, int32_t* indices) {
  const auto& [zs, ys, xs] = task.windows;
  const int64_t step = task.dilation[2];
  std::vector<int64_t> starts;  // Of the input's lines under a line of the output.
  for (int64_t line = band.first; line < band.end; ++line) {
    const PoolWindow &z = zs[line / ys.size()], &y = ys[line % ys.size()];
    starts.clear();
    for (int64_t i = 0; i < z.count; ++i) {
      const int64_t top = (z.first + i * task.dilation[0]) * planes.height + y.first;
      for (int64_t j = 0; j < y.count; ++j)
        starts.push_back((top + j * task.dilation[1]) * planes.width);
    }
    for (const PoolWindow x : xs) {
      for (int64_t next = 0; next < depth; next += kLanes) {
        const int64_t channel = std::min(next, depth - kLanes);
        V best = -std::numeric_limits<float>::infinity();
        Places place = starts[0] + x.first;
        for (const int64_t start : starts) {
          for (int64_t at = start + x.first, end = at + x.count * step; at != end; at += step) {
            const V value = V::load(input + (at - origin) * depth + channel);
            const auto wins = (value > best) | is_nan(value);
            best = select(wins, value, best);
            place = select(wins, Places(at), place);
          }
        }
        best.store(out + channel), place.store(indices + channel);
      }
      out += depth, indices += depth;
    }
  }
}

void add_to(float* target, const float* source, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    (V::load(target + i) + V::load(source + i)).store(target + i);
  for (; i < count; ++i) target[i] += source[i];
}

// A line of the gradient is spread along one line, which is then added to each under its windows.
void spread_plane(float* out, const float* grad, const WindowGrid& windows, const Planes& planes,
                  float* line, float* share) {
  const int64_t depth = planes.depth, length = planes.width * depth;
  for (const PoolWindow& z : windows[0]) {
    for (const PoolWindow& y : windows[1]) {
      std::fill_n(line, length, 0);
      for (const PoolWindow x : windows[2]) {
        const float divisor = z.divisor * y.divisor * x.divisor;
        int64_t c = 0;
        for (; c + kLanes <= depth; c += kLanes) (V::load(grad + c) / divisor).store(share + c);
        for (; c < depth; ++c) share[c] = grad[c] / divisor;
        if (depth == 1) {
          for (int64_t i = 0; i < x.count; ++i) line[x.first + i] += *share;
        } else {
          for (int64_t i = 0; i < x.count; ++i) add_to(line + (x.first + i) * depth, share, depth);
        }
        grad += depth;
      }
      for (int64_t i = z.first; i < z.first + z.count; ++i) {
        for (int64_t j = y.first; j < y.first + y.count; ++j)
          add_to(out + (i * planes.height + j) * length, line, length);
      }
    }
  }
}

}  // namespace

// Vectors run along the channels. Where those do not lie side by side, or are too few, a vector's
// worth is laid out so in the cache, a band at a time.
void VectorKernels::run(const PoolIndicesTask& task) const {
  const Planes planes(task.input, task.out);
  const int64_t depth = planes.depth, out_height = task.out.size(3), out_width = task.out.size(4);
  const int64_t lines = task.out.size(2) * out_height;
  const int64_t cached = caches().l1_bytes / 2 / (planes.width * kVectorBytes);
  const int64_t band_lines =
      task.input.size(2) > 1
          ? out_height
          : std::min(std::max<int64_t>(cached * out_height / planes.height, 2), lines);
  const int64_t bands = ceil_div(lines, band_lines);
  const int64_t at_once = depth == 1 ? kLanes : 1, jobs = ceil_div(planes.count, at_once) * bands;
  parallel_for(
      jobs, ceil_div(kElementGrain / 2 * jobs, task.input.numel()),
      [&](int64_t begin, int64_t end) {
        for (int64_t job = begin; job < end; ++job) {
          const int64_t plane = job / bands * at_once, first_line = job % bands * band_lines;
          const Band band{first_line, std::min(first_line + band_lines, lines)};
          const auto pixels = [&](const Tensor& tensor, int64_t positions, int64_t first) {
            return Tile::of(tensor, plane * positions * depth, depth, depth == 1 ? positions : 1)
                .at(first, 0);
          };
          const Tile out = pixels(task.out, planes.outputs, first_line * out_width);
          const Tile indices = pixels(task.indices, planes.outputs, first_line * out_width);
          if (depth >= kLanes) {
            find_maxima(task, planes, band, depth, pixels(task.input, planes.inputs, 0).as<float>(),
                        0, out.as<float>(), indices.as<int32_t>());
            continue;
          }
          const Band under = positions_under(task, planes, band);
          const int64_t lanes = depth == 1 ? std::min(kLanes, planes.count - plane) : depth;
          const int64_t inputs = under.end - under.first,
                        outputs = (band.end - band.first) * out_width;
          const Scratch<float> block(inputs * kLanes), maxima(outputs * kLanes);
          const Scratch<int32_t> places(outputs * kLanes);
          if (lanes < kLanes) std::fill_n(block.data(), inputs * kLanes, 0);
          copy_tile(Tile::of(block.data(), kLanes), pixels(task.input, planes.inputs, under.first),
                    inputs, lanes);
          find_maxima(task, planes, band, kLanes, block.data(), under.first, maxima.data(),
                      places.data());
          copy_tile(out, Tile::of(maxima.data(), kLanes), outputs, lanes);
          copy_tile(indices, Tile::of(places.data(), kLanes), outputs, lanes);
        }
      });
}

void VectorKernels::run(const PoolBackwardTask& task) const {
  const Planes planes(task.out, task.grad);
  const int64_t depth = planes.depth, inputs = planes.inputs * depth,
                outputs = planes.outputs * depth;
  parallel_for(planes.count, ceil_div(kElementGrain, inputs), [&](int64_t begin, int64_t end) {
    const Scratch<float> line(task.indices ? 0 : planes.width * depth), share(depth);
    for (int64_t plane = begin; plane < end; ++plane) {
      float* const out = task.out.data<float>() + plane * inputs;
      const float* const grad = task.grad.data<float>() + plane * outputs;
      std::fill_n(out, inputs, 0);
      if (!task.indices) {
        spread_plane(out, grad, task.windows, planes, line.data(), share.data());
        continue;
      }
      const int32_t* const places = task.indices->data<int32_t>() + plane * outputs;
      // Whoever holds the graph can write to what it saved, so a place is checked.
      const auto add = [&](int64_t i, int64_t channel) {
        if (uint32_t(places[i]) < planes.inputs) out[places[i] * depth + channel] += grad[i];
      };
      for (int64_t i = 0; depth == 1 && i < outputs; ++i) add(i, 0);
      for (int64_t i = 0; depth > 1 && i < outputs; i += depth) {
        for (int64_t channel = 0; channel < depth; ++channel) add(i + channel, channel);
      }
    }
  });
}

}  // namespace rt::cpu::RT_ISA
