// `interpolate` and `grid_sample`. Which inputs an output reads depends on how its position is
// rounded, so that is worked out here in torch's precision and order.
#include <cmath>

#include "common/image_tasks.h"
#include "ops/invoke.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/reals.h"
#include "ops/strides.h"
#include "ops/wide_floats.h"

namespace rt::ops {
namespace {

enum class Method { Nearest, NearestExact, Linear, Cubic };

struct Axis {
  int64_t inputs, outputs;
  double factor;  // The scale factor, or 0 if the sizes are to give it.
  bool align_corners;

  // From one output to the next, in inputs.
  template <class T>
  T step() const {
    if (align_corners) return outputs > 1 ? T(inputs - 1) / (outputs - 1) : 0;
    return factor > 0 ? T(1 / factor) : T(inputs) / outputs;
  }

  // torch's kernels are compiled to round this once.
  template <class T>
  T position(T step, int64_t output) const {
    return align_corners ? step * output : std::fma(step, output + T(0.5), T(-0.5));
  }
};

// torch has two kernels, which sometimes pick different neighbours.
template <class T>
Taps nearest_taps(const Axis& axis, bool exact, bool by_pixels) {
  const T step = by_pixels ? axis.step<float>() : axis.step<T>();
  const bool is_multiple = axis.outputs == axis.inputs || axis.outputs == 2 * axis.inputs;
  const auto source = [&](int64_t i) -> int64_t {
    if (exact && by_pixels) return float((i + 0.5) * step);
    if (exact) return float(std::max<T>(axis.position(step, i), 0) + 0.5);
    if (!by_pixels) return float(step * i);
    return is_multiple ? i >> (axis.outputs > axis.inputs) : int64_t(float(step) * i);
  };
  Taps taps{1, std::vector<int64_t>(axis.outputs), std::vector<double>(axis.outputs, 1)};
  for (int64_t i = 0; i < axis.outputs; ++i) taps.indices[i] = std::min(source(i), axis.inputs - 1);
  return taps;
}

// Keys' cubic with a = -0.75, at a distance of up to 1, and from there to 2.
template <class T>
T cubic_near(T x) {
  return std::fma(std::fma(T(1.25), x, T(-2.25)) * x, x, T(1));
}
template <class T>
T cubic_far(T x) {
  return std::fma(std::fma(std::fma(T(-0.75), x, T(3.75)), x, T(-6)), x, T(3));
}

template <class T>
Taps weighted_taps(const Axis& axis, bool cubic) {
  const int count = cubic ? 4 : 2;
  Taps taps{count, std::vector<int64_t>(count * axis.outputs),
            std::vector<double>(count * axis.outputs)};
  const T step = axis.step<T>();
  const bool is_copy = !cubic && axis.outputs == axis.inputs;
  for (int64_t i = 0; i < axis.outputs; ++i) {
    const T position = cubic ? axis.position(step, i) : std::max<T>(axis.position(step, i), 0);
    const int64_t left =
        is_copy ? i : std::min<int64_t>(std::floor(float(position)), axis.inputs - 1);
    const T t = is_copy ? 0 : std::clamp<T>(position - left, 0, 1);
    const std::array<T, 4> weights =
        cubic ? std::array{cubic_far(t + 1), cubic_near(t), cubic_near(1 - t), cubic_far(1 - t + 1)}
              : std::array<T, 4>{1 - t, t};
    for (int tap = 0; tap < count; ++tap) {
      taps.indices[i * count + tap] =
          is_copy ? i : std::clamp<int64_t>(left + tap - cubic, 0, axis.inputs - 1);
      taps.weights[i * count + tap] = weights[tap];
    }
  }
  return taps;
}

template <class T>
Taps taps_along(const Axis& axis, Method method, bool by_pixels) {
  if (method >= Method::Linear) return weighted_taps<T>(axis, method == Method::Cubic);
  return nearest_taps<T>(axis, method == Method::NearestExact, by_pixels);
}

// Whether torch would take its kernel that goes pixel by pixel.
bool torch_goes_by_pixels(const Tensor& input, const Dims& out) {
  if (input.rank() == 3) return false;
  const Dims last = format_strides(
      input.shape(), input.rank() == 4 ? MemoryFormat::ChannelsLast : MemoryFormat::ChannelsLast3d);
  return (input.size(1) > 3 && strides_match(input.shape(), input.strides(), last)) ||
         (input.rank() == 4 && out[2] + out[3] <= 128);
}

Method method_of(std::string_view mode, int axes) {
  constexpr std::string_view kLinear[] = {"linear", "bilinear", "trilinear"};
  if (mode == "nearest") return Method::Nearest;
  if (mode == "nearest-exact") return Method::NearestExact;
  if (mode == kLinear[axes - 1]) return Method::Linear;
  require_supported(mode == "bicubic" && axes == 2, "no kernel for this mode");
  return Method::Cubic;
}

// From the arguments `size` and `scale_factor`.
std::vector<Axis> axes_of(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int count = input.rank() - 2;
  const bool by_size = call.has(1), recomputes = call.has(5) && call.flag(5);
  require(by_size != call.has(2) && !(by_size && recomputes), "give a size or a scale factor");
  const Dims* list = call.get_if<Dims>(by_size ? 1 : 2);
  require(!list || list->size() == count, "a list has the wrong length");
  std::vector<Axis> axes;
  for (int i = 0; i < count; ++i) {
    const int64_t inputs = input.size(2 + i);
    const double factor = by_size ? 0 : list ? unpack_real((*list)[i]) : call.real(2);
    const double outputs = !by_size ? inputs * factor : list ? (*list)[i] : call.integer(1);
    require_supported(outputs >= 1 && outputs < (1 << 30), "the result is empty or huge");
    axes.push_back(
        {inputs, int64_t(outputs), recomputes ? 0 : factor, call.has(4) && call.flag(4)});
  }
  return axes;
}

Result interpolate(const Call& call) {
  const Tensor& input = call.tensor(0);
  const std::string_view mode = call.get<std::string_view>(3);
  const int count = input.rank() - 2;
  require(count >= 1 && count <= 3, "the input has the wrong rank");
  require(!call.has(4) || !(mode.starts_with("nearest") || mode == "area"),
          "align_corners does not suit the mode");
  require_supported(!call.flag(6), "no kernel for antialiasing");
  require_supported(input.numel() > 0, "the input is empty");
  const std::vector<Axis> axes = axes_of(call);
  Dims shape = input.shape();
  for (int i = 0; i < count; ++i) shape[2 + i] = axes[i].outputs;
  if (mode == "area")
    return compute(message("adaptive_avg_pool", count, "d"), {input, shape.slice(2, count + 2)});

  const Method method = method_of(mode, count);
  const int64_t width = shape[count + 1];
  require_worthwhile(width <= 4096 || shape.product() >= 16 * width,
                     "too few lines share the positions that are worked out");
  const MemoryFormat format = suggested_format(input);
  const Tensor out =
      Tensor::empty(input.device(), shape, format_strides(shape, format), input.dtype());
  const auto as_stored = [&](const Tensor& dense) {
    const int64_t channels = format == MemoryFormat::Contiguous ? 1 : shape[1];
    Dims stored{shape[0] * shape[1] / channels, 1, 1, 1, channels};
    std::copy_n(dense.shape().begin() + 2, count, stored.begin() + 4 - count);
    return dense.as_strided(stored, contiguous_strides(stored));
  };
  std::array<Taps, 3> taps;
  taps.fill({1, {0}, {1}});
  const auto along = input.dtype() == DType::Float64 ? taps_along<double> : taps_along<float>;
  for (int i = 0; i < count; ++i)
    taps[3 - count + i] = along(axes[i], method, torch_goes_by_pixels(input, shape));
  launch(InterpolateTask{as_stored(out), as_stored(as_contiguous(input, format)), std::move(taps)});
  return out;
}

Result grid_sample(const Call& call) {
  const Tensor &input = call.tensor(0), &points = call.tensor(1);
  const std::string_view padding = call.get<std::string_view>(3);
  require_supported(input.rank() == 4 && call.get<std::string_view>(2) == "bilinear" &&
                        (padding == "zeros" || padding == "border"),
                    "only bilinear sampling of images without reflection is native");
  require_same_dtype({&input, &points});
  require(points.rank() == 4 && points.size(0) == input.size(0) && points.size(3) == 2,
          "the grid does not suit the input");
  require_supported(input.numel() > 0 && points.numel() > 0, "the input or the grid is empty");
  const int64_t images = input.size(0), count = points.size(1) * points.size(2);
  const Tensor out = Tensor::empty(
      input.device(), {images, input.size(1), points.size(1), points.size(2)}, input.dtype());
  const Grid grid{reshape(points, {images, count, 2}), call.flag(4), padding == "border"};
  launch(InterpolateTask{out.view({images, input.size(1), count}), input, {}, &grid});
  return out;
}

}  // namespace

OpList resampling_ops() {
  // clang-format off
  return {
    {"interpolate", kFloats, "input: tensor, size: int|none = None, scale_factor: number|reals|none = None, mode: str = 'nearest', align_corners: bool|none = None, recompute_scale_factor: bool|none = None, antialias: bool = False", interpolate},
    {"interpolate", kFloats, "input: tensor, size: ints, scale_factor: none = None, mode: str = 'nearest', align_corners: bool|none = None, recompute_scale_factor: bool|none = None, antialias: bool = False", interpolate},
    {"grid_sample", kWideFloats, "input: tensor, grid: tensor, mode: str = 'bilinear', padding_mode: str = 'zeros', align_corners: bool", grid_sample},
  };
  // clang-format on
}

}  // namespace rt::ops
