"""Matrix products and convolution."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from remotetensor.testing.agreement import Tolerance
from remotetensor.testing.checks.case import FLOATS

from .operands import assert_as_torch, examples

# Multiply-adds. Under 2^24, past which bfloat16 goes to torch on some processors.
BUDGETS = [5000, 300_000, 4_000_000]
SPECIALS = [math.nan, math.inf, -math.inf]


def factor(draw, shape, dtype, specials=None):
    return draw.tensor(shape, dtype, specials, low=-1, high=1)


def for_depth(depth):
    # A sum of random terms is about sqrt(depth), and so is the number of its roundings that count.
    return Tolerance(8 + math.sqrt(depth), floor=math.sqrt(depth))


def product_sizes(draw, batches=1):
    budget = draw.choice(BUDGETS) // batches
    first = draw.size(min(budget, 16385))
    second = draw.size(min(budget, 300_000) // first)
    third = draw.size(min(budget // first // second, 300_000 // max(first, second)))
    return draw.permutation([first, second, third])


@examples(100)
def test_linear(draw):
    dtype, leading = draw.choice(FLOATS), draw.shape(draw.integer(0, 2), 4)
    rows, depth, cols = product_sizes(draw, math.prod(leading))
    x = factor(draw, [*leading, rows, depth], dtype, SPECIALS if draw.flag() else None)
    bias = factor(draw, [cols], dtype) if draw.flag() else None
    assert_as_torch(F.linear, [x, factor(draw, [cols, depth], dtype), bias], for_depth(depth))


@examples(100)
def test_matmul_broadcasts(draw):
    dtype, batch = draw.choice(FLOATS), draw.shape(draw.integer(0, 2), 6)
    rows, depth, cols = product_sizes(draw, math.prod(batch))
    left = draw.choice([[*draw.broadcast_from(batch), rows, depth]] * 4 + [[depth]])
    right = draw.choice([[*draw.broadcast_from(batch), depth, cols]] * 4 + [[depth]])
    operands = [factor(draw, left, dtype), factor(draw, right, dtype)]
    assert_as_torch(torch.matmul, operands, for_depth(depth))


@examples(80)
def test_many_small_products(draw):
    dtype, batch = draw.choice(FLOATS), draw.shape(draw.integer(1, 2), 2049)
    rows, depth, cols = (draw.integer(1, 8) for _ in range(3))
    left = factor(draw, [*draw.broadcast_from(batch), rows, depth], dtype, SPECIALS)
    if draw.flag():
        right = factor(draw, [*draw.broadcast_from(batch), depth, cols], dtype)
        assert_as_torch(torch.matmul, [left, right], for_depth(depth))
    else:
        parameters = [factor(draw, [cols, depth], dtype), factor(draw, [cols], dtype)]
        assert_as_torch(F.linear, [left, *parameters], for_depth(depth))


@examples(40)
def test_scaled_products(draw):
    dtype, batch = draw.choice(FLOATS), draw.shape(draw.integer(0, 1), 3)
    rows, depth, cols = product_sizes(draw, math.prod(batch))
    function = torch.baddbmm if batch else torch.addmm
    call = partial(function, beta=draw.choice([1, 0, -0.5]), alpha=draw.choice([1, 2]))
    added = factor(draw, draw.broadcast_from([*batch, rows, cols]), dtype, SPECIALS)
    a, b = factor(draw, [*batch, rows, depth], dtype), factor(draw, [*batch, depth, cols], dtype)
    assert_as_torch(call, [added, a, b], for_depth(depth))


@examples(140)
def test_convolution(draw):
    dtype, axes = draw.choice(FLOATS), draw.choice([2, 2, 1])
    if depthwise := draw.flag() and draw.flag():
        groups, inputs, filters = draw.size(97), 1, draw.choice([1, 1, 2])
    else:
        groups, inputs, filters = draw.choice([1, 1, 2, 3]), draw.size(33), draw.size(33)
    taps = [draw.choice([1, 2, 3, 5]) for _ in range(axes)]
    stride, dilation = ([draw.choice([1, 1, 2, 3]) for _ in taps] for _ in range(2))
    padding = [draw.integer(0, 3) for _ in taps]
    images, depth = draw.integer(1, 2), inputs * math.prod(taps)
    positions = draw.shape(
        axes, min(100 if depthwise else 1500, 10**6 // groups // filters // depth)
    )
    sizes = [
        max(1, extra + step * (count - 1) - 2 * pad)
        for extra, step, count, pad in zip(positions, dilation, taps, padding, strict=True)
    ]
    x = factor(draw, [images, groups * inputs, *sizes], dtype, SPECIALS if draw.flag() else None)
    weight = factor(draw, [groups * filters, inputs, *taps], dtype)
    bias = factor(draw, [groups * filters], dtype) if draw.flag() else None
    arguments = [x, weight, bias, stride, padding, dilation, groups]
    assert_as_torch(F.conv2d if axes == 2 else F.conv1d, arguments, for_depth(depth))
