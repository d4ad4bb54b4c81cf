"""Calls on images and volumes that the kernels must refuse, or leave to torch."""

import math
import platform

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt

WRONG = {
    "sizes": lambda x: F.interpolate(x, size=[5]),
    "factors": lambda x: F.interpolate(x, scale_factor=[2.0]),
    "size and factor": lambda x: F.interpolate(x, 4, 2.0),
    "NaN factor": lambda x: F.interpolate(x, scale_factor=math.nan),
    "no result": lambda x: F.interpolate(x, scale_factor=0.01),
    "corners": lambda x: F.interpolate(x, 4, align_corners=False),
    "mode": lambda x: F.interpolate(x, 4, mode="trilinear"),
    "reflection": lambda x: F.pad(x, (6, 0, 0, 0), "reflect"),
    "wrapping": lambda x: F.pad(x, (7, 0, 0, 0), "circular"),
    "padded axes": lambda x: F.pad(x, (1, 1), "replicate"),
    "padding value": lambda x: F.pad(x, (1, 1, 1, 1), "reflect", 2.0),
    "cutting": lambda x: F.pad(x, (-7, 0)),
    "shuffle": lambda x: F.pixel_shuffle(x, 3),
    "unshuffle": lambda x: F.pixel_unshuffle(x, 0),
    "slopes": lambda x: F.prelu(x, torch.ones(3)),
    "one position": lambda x: F.instance_norm(x[..., :1, :1]),
    "no statistics": lambda x: F.instance_norm(x, use_input_stats=False),
    "filter": lambda x: F.conv3d(x, torch.ones(1, 2, 5, 1, 1)),
    "window": lambda x: F.avg_pool3d(x, 5, padding=1),
    "grid": lambda x: F.grid_sample(x, torch.ones(2, 3, 3, 3), align_corners=True),
    "repeats": lambda x: x.repeat(2),
}

SLOWER_OR_UNUSUAL = {
    "one long signal": lambda x: F.avg_pool1d(x.view(1, 1, -1).repeat(1, 1, 20), 2),
    "one long line": lambda x: F.interpolate(x.view(1, 1, -1), 5000, mode="linear"),
    "antialiasing": lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True),
    "infinite grid": lambda x: F.grid_sample(x, x[..., :2] / 0, align_corners=True),
    "indices": lambda x: torch.adaptive_max_pool1d(x[0], 2)[1],
}


def images():
    return torch.arange(240.0).view(2, 4, 5, 6).cos()


@pytest.mark.parametrize("call", WRONG.values(), ids=WRONG)
def test_a_wrong_call_raises_torchs_error(call):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        call(images())
    with pytest.raises(expected.type) as actual:
        call(rt.RemoteTensor.from_torch(images()))
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("call", SLOWER_OR_UNUSUAL.values(), ids=SLOWER_OR_UNUSUAL)
def test_a_call_that_is_left_to_torch(call):
    with rt.profile() as profile:
        actual = call(rt.RemoteTensor.from_torch(images()))
    assert sum(profile.fallback.values()) == 1
    torch.testing.assert_close(actual.to_torch(), call(images()), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only oneDNN's x86 kernels are faster")
@pytest.mark.parametrize(("volumes", "fallbacks"), [(1, 0), (4, 1)])
def test_a_batch_of_small_volumes_is_left_to_torch(volumes, fallbacks):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(volumes, 64, 2, 5, 5, generator=generator)
    weight = (torch.randn(64, 64, 3, 3, 3, generator=generator) / 40).requires_grad_()
    expected = F.conv3d(x, weight, padding=1)
    with rt.profile() as profile:
        actual = F.conv3d(rt.RemoteTensor.from_torch(x), weight, padding=1)
    assert sum(profile.fallback.values()) == fallbacks
    results = ((y, *torch.autograd.grad(y.square().mean(), weight)) for y in (actual, expected))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_convolutions_padding_is_zeros_to_an_infinite_weight(groups):
    """As in torch's own kernel. oneDNN, which torch prefers at most sizes, skips the padding."""
    x, weight = torch.ones(2, 4, 5, 5), torch.ones(4, 4 // groups, 3, 3)
    weight[..., 0, 0] = math.inf
    with rt.strict():
        actual = F.conv2d(rt.RemoteTensor.from_torch(x), weight, padding=1, groups=groups)
    expected = F.conv2d(F.pad(x, (1, 1, 1, 1)), weight, groups=groups)
    torch.testing.assert_close(actual.to_torch(), expected, equal_nan=True)
