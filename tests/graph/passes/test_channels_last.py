"""Convolutions whose weights are not frozen, on channels-last images."""

import math

import pytest
import torch
import torch.nn.functional as F
from common import plain, remote

import remotetensor as rt
from remotetensor.graph.passes import channels_last

from ..support import CLOSE, after, assert_like_torch, in_every_way, native_calls

LAST = torch.channels_last
# The input's shape, the weight's, and the other arguments.
LAYERS = {
    "packed by each thread": ((1, 70, 11, 7), (150, 70, 1, 1), {}),
    "in slices of the depth": ((1, 100, 15, 16), (130, 100, 3, 3), {"stride": 2, "padding": 1}),
    "packed ahead": ((2, 3, 37, 36), (40, 3, 7, 5), {"stride": (2, 1), "padding": (3, 2)}),
    "shallower than a vector": ((1, 3, 13, 5), (35, 3, 1, 1), {}),
    "grouped": ((2, 20, 9, 10), (42, 10, 2, 3), {"dilation": 2, "groups": 2}),
    "small squares": ((1, 144, 6, 6), (144, 144, 3, 3), {"padding": 1}),
    "large squares": ((2, 80, 11, 14), (80, 80, 3, 3), {"padding": (1, 2)}),
    "transformed ahead": ((10, 32, 26, 23), (48, 32, 3, 3), {}),
}
BY_WINOGRAD = ["small squares", "large squares", "transformed ahead"]


def operands(name):
    shape, filters, options = LAYERS[name]
    torch.manual_seed(0)
    x = torch.randn(shape).contiguous(memory_format=LAST)
    return x, torch.randn(filters) / math.prod(filters[1:]) ** 0.5, options


def eagerly(x, weight, options):
    with rt.strict():
        return plain(F.conv2d(remote(x), weight, **options))


@pytest.mark.usefixtures("on_each_instruction_set")
@pytest.mark.parametrize("name", LAYERS)
def test_each_algorithm_with_an_epilogue(name):
    x, weight, options = operands(name)
    bias, scale, shift = torch.randn(3, len(weight))
    residual = torch.randn_like(F.conv2d(x, weight, **options))

    def function(x, residual):
        out = F.conv2d(x, weight, bias, **options) * scale.view(-1, 1, 1) + shift.view(-1, 1, 1)
        return F.silu(out + residual)

    x[0, :, 2, 2] *= 200  # Winograd's method leaves the squares around it to the direct way.
    run = rt.trace(function, x, residual)
    assert_like_torch(run, function, x, residual, rtol=1e-4, atol=1e-3)
    assert native_calls(run, x, residual)["conv2d"] == 1
    planar = x.contiguous(), residual.contiguous()
    assert_like_torch(rt.trace(function, *planar), function, *planar, rtol=1e-4, atol=1e-3)
    last = weight.contiguous(memory_format=LAST)
    expected = F.conv2d(x, weight, **options)
    torch.testing.assert_close(eagerly(x, last, options), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", BY_WINOGRAD)
def test_only_fractions_go_through_winograds_transform(name):
    x, weight, options = operands(name)
    x, weight = x.round(), (weight * 50).round()
    assert torch.equal(eagerly(x, weight, options), F.conv2d(x, weight, **options))
    weight[-1, -1, -1, -1] = 0.5
    actual, expected = eagerly(x, weight, options), F.conv2d(x, weight, **options)
    assert (actual - expected).norm() < 1e-5 * expected.norm()
    # Only the small squares' transform is exact on halves.
    assert torch.equal(actual, expected) == (name == "small squares")


@pytest.mark.parametrize("outlier", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("name", BY_WINOGRAD)
def test_an_outlier_spoils_only_the_outputs_that_read_it(name, outlier):
    for operand in (0, 1):
        *tensors, _ = operands(name)
        tensors[0][:, 3, ::2] = 0
        tensors[operand][0, 3, 1, 1] = outlier
        actual, expected = eagerly(*tensors, {"padding": 1}), F.conv2d(*tensors, padding=1)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("taps", [(2, 2), (1, 2), (4, 3)])
def test_more_padding_after_the_image_than_before(taps):
    x = torch.randn(2, 5, 9, 8).contiguous(memory_format=LAST)
    weight, same = torch.randn(20, 5, *taps), {"padding": "same"}
    torch.testing.assert_close(eagerly(x, weight, same), F.conv2d(x, weight, **same), **CLOSE)


@pytest.mark.parametrize(
    ("taps", "stride", "padding"), [(3, 1, 0), (3, 2, 1), (4, 2, 1), (6, 2, 3)]
)
def test_a_transposed_convolution(taps, stride, padding):
    x = torch.randn(2, 32, 9, 8).contiguous(memory_format=LAST)
    arguments = torch.randn(32, 48, taps, taps) / 9, torch.randn(48), stride, padding, stride - 1
    with rt.strict():
        actual = plain(F.conv_transpose2d(remote(x), *arguments))
    torch.testing.assert_close(actual, F.conv_transpose2d(x, *arguments), **CLOSE)


def test_a_huge_scale_is_not_multiplied_into_the_filters():
    x = torch.full((1, 16, 8, 8), 1e-30).contiguous(memory_format=LAST)
    weight, scale = torch.full((32, 16, 1, 1), 1e20), torch.full((32, 1, 1), 1e20)

    def function(x):
        return F.conv2d(x, weight) * scale

    assert_like_torch(rt.trace(function, x), function, x)


def chain(filters):
    first, second = torch.randn(filters, 3, 3, 3) / 5, torch.randn(32, filters, 1, 1) / 5

    def function(x):
        return F.conv2d(F.max_pool2d(F.conv2d(x, first).relu(), 2), second)

    return function, first


def test_only_the_start_of_a_chain_of_wide_convolutions_is_laid_out():
    x, passes = torch.randn(2, 3, 12, 13), [channels_last.lay_out_chains]
    calls = ["conv2d", "relu", "max_pool2d", "conv2d"]
    assert after(passes, chain(32)[0], x) == ["laid_out", *calls]
    assert after(passes, chain(8)[0], x) == calls
    weight = torch.randn(32, 3, 3, 3)
    assert after(passes, lambda x: F.conv2d(x, weight), x) == ["conv2d"]


@in_every_way("frozen")
def test_a_chain_has_torchs_strides_and_sees_writes_to_its_weights(make):
    (function, weight), x = chain(32), torch.randn(2, 3, 12, 13)
    run = make(function, x)
    assert_like_torch(run, function, x)
    weight.neg_()
    assert_like_torch(run, function, x)
