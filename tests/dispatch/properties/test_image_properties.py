"""Volumes, resampling and padding."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from remotetensor.testing.agreement import BIT_EXACT, EQUAL, SUMMED, Tolerance
from remotetensor.testing.checks.case import ALL_DTYPES, FLOATS, Random

from .operands import assert_as_torch, examples

SPECIALS = [math.nan, math.inf, -math.inf, 0.0, -0.0]
AVERAGED = Tolerance(32, floor=3)


def images(draw, shape, dtype, specials=None):
    x = draw.tensor(shape, dtype, specials)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if draw.flag() and x.ndim > 2 else x


def each_axis(draw, axes, low, high):
    return [draw.integer(low, high) for _ in range(axes)]


@examples(40)
def test_conv3d(draw):
    dtype, groups = (
        draw.choice([torch.float32, torch.float32, torch.float64]),
        draw.choice([1, 1, 3]),
    )
    taps, stride, dilation = (each_axis(draw, 3, 1, draw.choice([1, 3])) for _ in range(3))
    channels, filters = draw.size(5), draw.size(33)
    sizes = [(k - 1) * d + draw.size(9) for k, d in zip(taps, dilation, strict=True)]
    x = images(draw, [draw.integer(1, 3), channels * groups, *sizes], dtype)
    weight = images(draw, [filters * groups, channels, *taps], dtype)
    bias = draw.tensor([filters * groups], dtype) if draw.flag() else None
    padding = each_axis(draw, 3, 0, draw.choice([0, 2]))
    arguments = [
        x[0] if draw.integer(0, 4) == 0 else x,
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
    ]
    assert_as_torch(F.conv3d, arguments, SUMMED)


@examples(6)
def test_conv3d_by_winograd(draw):
    depth = draw.integer(2, 3)
    shape = [draw.integer(1, 2), 16, draw.integer(6, 9), *each_axis(draw, 2, 14, 18)]
    x = images(draw, shape, torch.float32)
    weight = images(draw, [32, 16, depth, 3, 3], torch.float32)
    stride, padding = (draw.integer(1, depth), 1, 1), each_axis(draw, 3, 0, 2)
    assert_as_torch(F.conv3d, [x, weight, None, stride, padding], SUMMED)


@pytest.mark.parametrize("outlier", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("operand", [0, 1])
def test_an_outlier_spoils_only_the_outputs_that_read_it(operand, outlier):
    random = Random(torch.float32)
    operands = [random(1, 16, 6, 18, 18), random(32, 16, 3, 3, 3)]
    operands[operand][0, 3, 2, 1, 1] = outlier
    if operand == 1:
        operands[0][0, 3, :, ::2] = 0
    assert_as_torch(F.conv3d, operands, Tolerance(256, floor=100))


@examples(6)
def test_conv2d_by_winograd(draw):
    x = images(draw, [draw.integer(2, 3), 32, *each_axis(draw, 2, 19, 26)], torch.float32)
    weight, bias = images(draw, [48, 32, 3, 3], torch.float32), draw.tensor([48], torch.float32)
    assert_as_torch(F.conv2d, [x, weight, bias, 1, each_axis(draw, 2, 0, 3)], SUMMED)


def test_filters_that_count_are_exact():
    random = Random(torch.float32)
    operands = [random(2, 32, 24, 24).round(), random(48, 32, 3, 3).round()]
    assert_as_torch(F.conv2d, operands, EQUAL)


def test_a_large_input_is_convolved_in_parts():
    random = Random(torch.float32)
    operands = [random(1, 16, 5, 49, 256), random(32, 16, 3, 3, 3), random(32)]
    assert_as_torch(partial(F.conv3d, padding=1), operands, SUMMED)


@examples(15)
def test_conv_transpose3d(draw):
    taps, channels, filters = each_axis(draw, 3, 1, 3), draw.size(19), draw.size(9)
    random = draw.random(draw.choice(FLOATS[:2]))
    x = random(*[2] * draw.flag(), channels, *each_axis(draw, 3, 1, 5))
    arguments = [x, random(channels, filters, *taps), random(filters) if draw.flag() else None]
    assert_as_torch(F.conv_transpose3d, [*arguments, taps], SUMMED)


@examples(40)
def test_pools_along_any_axes(draw):
    axes, kind = draw.choice([1, 3]), draw.choice(["max", "avg", "adaptive_max", "adaptive_avg"])
    axes = draw.integer(1, 3) if kind == "adaptive_max" else axes
    window, stride = each_axis(draw, axes, 1, 3), each_axis(draw, axes, 1, 3)
    padding = [draw.integer(0, size // 2) for size in window]
    sizes = [2 * size + draw.size(9) - 1 for size in window]
    dtype = draw.choice(FLOATS[:2] if (kind, axes) == ("avg", 3) else FLOATS)
    x = images(draw, [draw.integer(1, 2), draw.size(19), *sizes], dtype, SPECIALS)
    options = {
        "max": [window, stride, padding, draw.integer(1, 2), draw.flag()],
        "avg": [
            window,
            stride,
            padding,
            draw.flag(),
            draw.flag(),
            *[3] * (axes == 3 and draw.flag()),
        ],
    }.get(kind, [window])
    arguments = [x[0] if draw.integer(0, 3) == 0 else x, *options]
    assert_as_torch(
        getattr(F, f"{kind}_pool{axes}d"), arguments, EQUAL if "max" in kind else AVERAGED
    )


@examples(70)
def test_interpolate(draw):
    axes = draw.choice([1, 2, 2, 3])
    linear = ["linear", "bilinear", "trilinear"][axes - 1]
    mode = draw.choice(["nearest", "nearest-exact", linear, "bicubic" if axes == 2 else linear])
    largest = [600, 90, 12][axes - 1]
    shape = [
        draw.integer(1, 2),
        draw.choice([1, 3, 4, 19]),
        *(draw.size(largest) + 1 for _ in range(axes)),
    ]
    factors = [draw.choice([0.5, 0.7, 1, 1.01, 1.1, 4 / 3, 1.5, 2, 2.05, 3]) for _ in range(axes)]
    options = draw.choice(
        [
            {"size": [draw.size(largest) for _ in range(axes)]},
            {"scale_factor": factors[0]},
            {"scale_factor": factors, "recompute_scale_factor": draw.flag()},
        ]
    )
    is_nearest = mode.startswith("nearest")
    call = partial(
        F.interpolate, mode=mode, align_corners=None if is_nearest else draw.flag(), **options
    )
    x = images(draw, shape, draw.choice(FLOATS), SPECIALS)
    assert_as_torch(call, [x], BIT_EXACT if is_nearest else AVERAGED)


@examples(15)
def test_grid_sample(draw):
    dtype, batch = draw.choice(FLOATS[:2]), draw.integer(1, 2)
    x = images(draw, [batch, draw.size(33), draw.size(19), draw.size(19)], dtype, SPECIALS)
    grid = draw.tensor([batch, draw.size(19), draw.size(19), 2], dtype, low=-1.3, high=1.3)
    padding = draw.choice(["zeros", "border"])
    assert_as_torch(F.grid_sample, [x, grid, "bilinear", padding, draw.flag()], AVERAGED)


@examples(40)
def test_pad(draw):
    mode, axes = draw.choice(["constant", "reflect", "replicate", "circular"]), draw.integer(1, 3)
    shape = [draw.size(19) for _ in range(axes + draw.integer(mode != "constant", 2))]
    widths = [
        draw.integer(0 if mode == "circular" else -((size - 1) // 2), size - (mode == "reflect"))
        for size in shape[: -axes - 1 : -1]
        for _ in range(2)
    ]
    x = images(draw, shape, draw.choice([*FLOATS, torch.int64, torch.uint8]), SPECIALS)
    assert_as_torch(F.pad, [x, widths, mode, 2.5 if mode == "constant" else None], BIT_EXACT)


@examples(15)
def test_rearranging(draw):
    side, dtype = draw.integer(1, 3), draw.choice(ALL_DTYPES)
    channels, height, width = (draw.size(9) for _ in range(3))
    batch = [draw.integer(1, 2)] * draw.flag()
    deep = images(draw, [*batch, channels * side**2, height, width], dtype)
    wide = images(draw, [*batch, channels, height * side, width * side], dtype)
    assert_as_torch(F.pixel_shuffle, [deep, side], BIT_EXACT)
    assert_as_torch(F.pixel_unshuffle, [wide, side], BIT_EXACT)
    assert_as_torch(lambda x: x.repeat(side, 1, 2, 1), [deep], BIT_EXACT)


@examples(15)
def test_layers_with_a_weight_for_each_channel(draw):
    dtype, channels = draw.choice(FLOATS), draw.size(33)
    sizes = [draw.integer(5, 9), *(draw.size(9) for _ in range(draw.integer(0, 2)))]
    x = images(draw, [draw.integer(1, 2), channels, *sizes], dtype)
    weight, bias = (draw.tensor([channels], dtype) for _ in range(2))
    # Where all of a channel is equal, torch's result is mostly rounding.
    if x.stride(2):
        assert_as_torch(F.instance_norm, [x, None, None, weight, bias], Tolerance(64, floor=3))
    assert_as_torch(F.prelu, [x, weight if draw.flag() else weight[:1]], BIT_EXACT)
