"""The layers of image and video models, in graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remotetensor as rt

from ..support import assert_like_torch, in_every_way, native_calls


def video_block(channels):
    layers = nn.Sequential(nn.Conv3d(channels, channels, 3, padding=1), nn.BatchNorm3d(channels))
    nn.init.normal_(layers[1].running_mean), nn.init.normal_(layers[1].weight)
    layers.eval().requires_grad_(False)
    return lambda x: F.max_pool3d((layers(x) + x).relu(), 2)


@in_every_way("built", "compiled")
def test_a_convolution_of_volumes_takes_its_epilogue(make):
    block, x = video_block(12), torch.randn(2, 12, 4, 6, 7)
    run = make(block, x)
    assert_like_torch(run, block, x)
    assert set(native_calls(run, x)) - {"fused"} == {"conv3d", "max_pool3d"}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize(
    ("shape", "taps"),
    [
        ((2, 32, 6, 16, 16), 3),  # Winograd
        ((2, 12, 4, 8, 7), 3),  # A matmul for each volume
        ((3, 12, 2, 3, 4), 3),  # One for all
        ((2, 4, 4, 6, 7), 3),  # Directly
        ((2, 12, 4, 6, 7), 1),
        ((2, 12, 1, 1, 1), 1),
    ],
)
def test_each_algorithm_applies_the_epilogue(shape, taps, layout):
    weight = torch.randn(shape[1], shape[1], taps, taps, taps) / 9
    bias, scale = torch.randn(2, shape[1])

    def function(x):
        return F.silu(F.conv3d(x, weight, bias, padding=taps // 2) * scale.view(-1, 1, 1, 1) + x)

    x = torch.randn(shape).contiguous(memory_format=layout)
    run = rt.trace(function, x)
    assert_like_torch(run, function, x)
    assert set(native_calls(run, x)) <= {"conv3d", "contiguous"}


@in_every_way("built", "dynamic")
def test_an_upsampling_network_stays_native(make):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect"),
        nn.InstanceNorm2d(16, affine=True),
        nn.PReLU(16),
        nn.Upsample(scale_factor=(2, 1.5), mode="bilinear"),
        nn.Conv2d(16, 16, 3, padding=1, padding_mode="circular"),
        nn.PReLU(),
        nn.PixelShuffle(2),
    ).requires_grad_(False)

    def function(x):
        return F.interpolate(model(x), x.shape[2:], mode="bicubic").repeat(1, 2, 1, 1)

    x = torch.randn(2, 3, 9, 10)
    run = make(function, x)
    assert_like_torch(run, function, x)
    assert {"pad", "instance_norm", "interpolate", "pixel_shuffle"} <= set(native_calls(run, x))


def test_nearest_neighbours_do_not_depend_on_the_layout_that_a_graph_chooses():
    convolution = nn.Conv2d(3, 16, 1).requires_grad_(False)

    def function(x):  # Channels-last, torch would round this factor to 2.
        return F.interpolate(convolution(x), scale_factor=(40, 2.05))

    x = torch.randn(1, 3, 4, 19)
    assert_like_torch(rt.trace(function, x, freeze=True), function, x)


def test_channels_are_pooled_whatever_layout_a_graph_chooses():
    convolution = nn.Conv2d(3, 16, 1).requires_grad_(False)

    def function(x):
        return F.max_pool3d(convolution(x), (2, 1, 1))

    x = torch.randn(2, 3, 4, 5)
    assert_like_torch(rt.trace(function, x, freeze=True), function, x)


def test_instance_norm_still_updates_its_statistics():
    def function(x, mean, variance):
        return F.instance_norm(x, mean, variance)

    inputs = torch.randn(2, 3, 5), torch.zeros(3), torch.ones(3)
    assert_like_torch(rt.trace(function, *inputs), function, *inputs)
