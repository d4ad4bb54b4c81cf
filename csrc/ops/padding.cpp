// Results that hold the input's elements in other places: with a border, repeated or shuffled.
#include "common/image_tasks.h"
#include "ops/op.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/strides.h"

namespace rt::ops {
namespace {

PadMode mode_named(std::string_view name) {
  if (name == "reflect") return PadMode::Reflect;
  if (name == "replicate") return PadMode::Replicate;
  if (name == "circular") return PadMode::Circular;
  require(name == "constant", "the mode is unknown");
  return PadMode::Constant;
}

void check_widths(PadMode mode, int64_t size, int64_t before, int64_t after) {
  const int64_t least = std::min(before, after), most = std::max(before, after);
  require_supported(most <= INT32_MAX && least > -size &&
                        size + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0) > 0,
                    "the padding is huge, or cuts off the whole input");
  require(mode != PadMode::Reflect || most < size, "the padding is wider than the input");
  require(mode != PadMode::Circular || most <= size, "the padding wraps around more than once");
  require_supported(mode != PadMode::Circular || least >= 0, "circular padding is negative");
}

// A channels-last tensor's sizes, or the like, in the order of its memory.
Dims as_stored(Dims values, MemoryFormat format) {
  if (format != MemoryFormat::Contiguous)
    std::rotate(values.begin() + 1, values.begin() + 2, values.end());
  return values;
}

Result pad(const Call& call) {
  const Tensor& input = call.tensor(0);
  const Dims& widths = call.get<Dims>(1);
  const PadMode mode = mode_named(call.get<std::string_view>(2));
  const int rank = input.rank(), others = rank - widths.size() / 2;
  const double value = call.has(3) ? call.real(3) : 0;
  require(widths.size() % 2 == 0 && others >= 0, "the padding does not suit the input");
  require(mode == PadMode::Constant ||
              (value == 0 && (others == 1 || others == 2) && rank > others && rank <= others + 3),
          "the mode does not suit the arguments");
  require(input.dtype() != DType::Bool || mode == PadMode::Constant || mode == PadMode::Circular,
          "the mode does not suit the dtype");
  require_supported(input.numel() > 0, "the input is empty");
  require_supported(fits(value, input.dtype()), "a number does not fit the dtype");

  Dims shape = input.shape(), before = Dims::filled(rank, 0);
  for (int i = 0, dim = rank - 1; dim >= others; i += 2, --dim) {
    check_widths(mode, shape[dim], widths[i], widths[i + 1]);
    before[dim] = widths[i];
    shape[dim] += widths[i] + widths[i + 1];
  }
  if (mode == PadMode::Constant && std::ranges::all_of(widths, [](int64_t n) { return n <= 0; })) {
    Tensor kept = input;
    for (int dim = others; dim < rank; ++dim) kept = kept.narrow(dim, -before[dim], shape[dim]);
    return copy_of(kept, strides_like(kept), kept.dtype());
  }

  const MemoryFormat format =
      mode == PadMode::Circular ? MemoryFormat::Contiguous : suggested_format(input);
  const Tensor out =
      Tensor::empty(input.device(), shape, format_strides(shape, format), input.dtype());
  const auto memory_of = [&](const Tensor& dense) {
    const Dims stored = as_stored(dense.shape(), format);
    return dense.as_strided(stored, contiguous_strides(stored));
  };
  launch(PadTask{memory_of(out), memory_of(as_contiguous(input, format)), as_stored(before, format),
                 mode, value});
  return out;
}

// Moves squares of pixels from the channels to the height and the width, or back.
template <bool Spreads>
Result shuffle_pixels(const Call& call) {
  const Tensor& input = call.tensor(0);
  const int64_t side = call.integer(1);
  const int rank = input.rank();
  require(rank >= 3 && side > 0 && side <= INT32_MAX, "the input or the factor is not valid");
  require_supported(input.numel() > 0, "the input is empty");
  const MemoryFormat format = suggested_format(input);
  require(format != MemoryFormat::ChannelsLast3d, "the memory format is not valid");
  const int64_t channels = input.size(-3), height = input.size(-2), width = input.size(-1);
  require(Spreads ? channels % (side * side) == 0 : height % side == 0 && width % side == 0,
          "the factor does not divide the input");
  require_worthwhile(!Spreads || side > 3 || format == MemoryFormat::Contiguous || channels < 64 ||
                         input.numel() < 65536,
                     "torch has a loop for spreading many channels that lie together");

  Dims shape = input.shape();
  shape[rank - 3] = Spreads ? channels / (side * side) : channels * side * side;
  shape[rank - 2] = Spreads ? height * side : height / side;
  shape[rank - 1] = Spreads ? width * side : width / side;
  const Tensor out =
      Tensor::empty(input.device(), shape, format_strides(shape, format), input.dtype());
  const Tensor &deep = Spreads ? input : out, &wide = Spreads ? out : input;
  const int64_t images = shape.slice(0, rank - 3).product();
  const Tensor squares =
      reshape(deep, {images, wide.size(-3), side, side, deep.size(-2), deep.size(-1)})
          .permute({0, 1, 4, 2, 5, 3});
  const Tensor pixels = reshape(wide, squares.shape());
  const Tensor &to = Spreads ? pixels : squares, &from = Spreads ? squares : pixels;
  if (format == MemoryFormat::Contiguous && wide.size(-1) < 64) {
    // All at once, a tile of the copy would be one short line.
    for (int64_t x = 0; x < side; ++x) launch(CopyTask{to.select(-1, x), from.select(-1, x)});
  } else {
    launch(CopyTask{to, from});
  }
  return out;
}

Result repeat(const Call& call) {
  const Dims& repeats = call.get<Dims>(1);
  const Tensor& input = call.tensor(0);
  require(repeats.size() >= input.rank(), "there are too few repeats");
  const int added = repeats.size() - input.rank();
  Dims shape, tiled, strides;  // The last two have a dimension of its own for each repeat.
  const auto add = [&](int64_t size, int64_t stride) {
    if (size == 1) return;
    require_supported(tiled.size() < kMaxRank, "there are too many dimensions");
    tiled.push_back(size);
    strides.push_back(stride);
  };
  for (int i = 0; i < repeats.size(); ++i) {
    const int64_t size = i < added ? 1 : input.size(i - added);
    require_supported(repeats[i] > 0 && repeats[i] <= INT32_MAX && size > 0 && size <= INT32_MAX,
                      "the result is empty or huge");
    shape.push_back(repeats[i] * size);
    add(repeats[i], 0);
    add(size, i < added ? 0 : input.stride(i - added));
  }
  const Tensor out = Tensor::empty(input.device(), shape, input.dtype());
  launch(CopyTask{out.view(tiled), input.as_strided(tiled, strides)});
  return out;
}

}  // namespace

OpList padding_ops() {
  // clang-format off
  return {
    {"pad", kAnyDType, "input: tensor, pad: ints, mode: str = 'constant', value: number|none = None", pad},
    {"pixel_shuffle", kAnyDType, "input: tensor, upscale_factor: int", shuffle_pixels<true>},
    {"pixel_unshuffle", kAnyDType, "input: tensor, downscale_factor: int", shuffle_pixels<false>},
    {"repeat", kAnyDType, "input: tensor, repeats: *ints", repeat},
  };
  // clang-format on
}

}  // namespace rt::ops
