"""Both passes of convolution, pooling and the norms, for random geometry and layouts."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import remotetensor as rt
from remotetensor.dispatch.autograd import channel_norms, pooling
from remotetensor.testing.checks.case import copy_with_layout, remote_with_layout

ROUNDS = 60


def laid_out(draw, shape):
    order = list(range(len(shape)))
    if (kind := draw.randrange(4)) == 0:
        draw.shuffle(order)
    elif kind == 1 and len(shape) > 2:
        order.append(order.pop(1))
    stored = torch.randn([shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(shape))])


def each(draw, axes, low, high):
    return [draw.randint(low, high) for _ in range(axes)]


def convolution(draw, axes):
    groups = draw.choice([1, 1, 2, 17])
    channels, filters = (draw.choice([1, 1, 3, 16, 18] if groups < 3 else [1]) for _ in range(2))
    function = partial(
        getattr(F, f"conv{axes}d"),
        stride=each(draw, axes, 1, 3),
        padding=each(draw, axes, 0, 3),
        dilation=each(draw, axes, 1, 2),
        groups=groups,
    )
    image = [draw.randint(1, 3), groups * channels, *each(draw, axes, 1, 24 // axes)]
    return function, [image, [groups * filters, channels, *each(draw, axes, 1, 4)]]


def pool(draw, axes):
    name = draw.choice(["max", "avg", "adaptive_max", "adaptive_avg"])
    options = {"output_size": each(draw, axes, 1, 5)}
    if not name.startswith("adaptive"):
        taps = each(draw, axes, 1, 4)
        options = {"kernel_size": taps, "padding": [draw.randint(0, x // 2) for x in taps]}
        options |= {"stride": each(draw, axes, 1, 3), "ceil_mode": draw.random() < 0.5}
        if name == "avg":
            options["count_include_pad"] = draw.random() < 0.5
    image = [draw.randint(1, 3), draw.choice([1, 3, 16, 21]), *each(draw, axes, 1, 24 // axes)]
    return partial(getattr(F, f"{name}_pool{axes}d"), **options), [image]


def norm(draw, axes):
    groups = draw.randint(1, 9)
    channels = groups * draw.choice([1, 2, 7])
    function = draw.choice(
        [
            lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True, eps=0.1),
            lambda x, w, b: F.group_norm(x, groups, w, b, eps=0.1),
            lambda x, w, b: F.instance_norm(x, weight=w, bias=b, eps=0.1),
        ]
    )
    image = [draw.randint(1, 9), channels, *each(draw, axes, 1, 100 // axes**3 + 1)]
    return function, [image, [channels], [channels]]


@pytest.mark.parametrize("layer", [convolution, pool, norm])
def test_both_passes_are_torchs(monkeypatch, layer):
    for module in (channel_norms, pooling):
        monkeypatch.setattr(module, "FEWEST_ELEMENTS", dict.fromkeys(module.FEWEST_ELEMENTS, 1))
    native = 0
    for seed in range(ROUNDS):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        function, shapes = layer(draw, draw.randint(1, 3))
        operands = [laid_out(draw, shape) for shape in shapes]
        plain = [copy_with_layout(x).requires_grad_() for x in operands]
        remote = [remote_with_layout(x).requires_grad_() for x in operands]
        try:
            expected = function(*plain)
        except (RuntimeError, ValueError) as error:
            with pytest.raises(type(error)):
                function(*remote)
            continue
        grad = laid_out(draw, expected.shape)
        with rt.profile() as profile:
            actual = function(*remote)
            ours = [actual, *torch.autograd.grad(actual, remote, grad)]
        native += any(name.endswith("_backward") for name in profile.native)
        assert actual.stride() == expected.stride(), seed
        # In float64, since torch's own float32 is the less accurate for some layouts.
        wide = [x.double().contiguous().requires_grad_() for x in operands]
        exact = [
            out := function(*wide),
            *torch.autograd.grad(out, wide, grad.double().contiguous()),
        ]
        torch.testing.assert_close([x.double() for x in ours], exact, rtol=1e-4, atol=2e-4)
    assert native > ROUNDS // 2
