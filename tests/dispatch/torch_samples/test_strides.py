"""New results have torch's strides even where they are arbitrary: on sizes of one and zero.

Later calls read them all the same, to guess a memory format.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.filterwarnings("ignore")

_SHAPES = [(2, 3, 4, 2), (2, 1, 4, 2), (2, 3, 1, 1), (1, 3, 1, 2), (2, 0, 1, 3), (3, 1, 2), (1, 3)]


def _expanded_ints(x):
    return x[:1].int().expand_as(x)


_CALLS = {
    "abs": torch.abs,
    "add": lambda x: x + x.contiguous(),
    "add_number": lambda x: x + 2,
    "add_promoted": lambda x: x.long() + x[:1],
    "expanded_promoted": lambda x: [
        _expanded_ints(x) * x,
        _expanded_ints(x) < x,
        _expanded_ints(x).exp(),
        _expanded_ints(x).where(x > 1, x),
    ],
    "rsub": lambda x: 2 - x,
    "rdiv": lambda x: 2 / x,
    "compare": lambda x: x > 1,
    "bools": lambda x: (x > 1) * (x > 0),
    "pow": lambda x: [x**1, x**2, x**0, x**1.5, 2**x, x**x],
    "clamp": lambda x: [x.clamp(1, 2), x.clamp(1), x.clamp(max=1), x.clamp_min(1), x.clamp(x, x)],
    "relu": lambda x: [F.relu(x), F.relu6(x), F.hardtanh(x), F.leaky_relu(x), F.elu(x)],
    "smooth": lambda x: [F.gelu(x), F.silu(x), F.mish(x), F.softplus(x)],
    "hard": lambda x: [F.hardswish(x), F.hardsigmoid(x)],
    "where": lambda x: [torch.where(x > 1, x, 0), x.masked_fill(x > 1, 0)],
    "lerp": lambda x: [x.lerp(x, 0.3), x.addcmul(x, x), x.isclose(x)],
    "copy": lambda x: [x.clone(), x.double(), x.contiguous(), torch.ones_like(x)],
    "join": lambda x: [torch.cat([x, x], 1), torch.stack([x, x], 1), torch.stack([x, x], -1)],
    "index_copy": lambda x: x.index_copy(0, torch.tensor([0]), x[:1]),
    "reduce": lambda x: [x.sum(0, True), x.mean(-1, True), x.amax(0, True), x.max(0, True)],
    "spread": lambda x: [x.var(0, False, True), x.norm(2, 0, True), x.any(0, True)],
    "along": lambda x: [x.cumsum(0), x.softmax(1), x.log_softmax(-1), F.normalize(x)],
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: [
        F.rms_norm(x, x.shape[-1:]),
        F.rms_norm(x, x.shape[-2:], torch.ones(x.shape[-2:])),
    ],
    "batch_norm": lambda x: F.batch_norm(x, torch.zeros(x.size(1)), torch.ones(x.size(1))),
    "group_norm": lambda x: F.group_norm(x, 1),
    "linear": lambda x: F.linear(x, torch.ones(2, x.size(-1)), torch.ones(2)),
    "matmul": lambda x: [x @ x.mT, torch.ones(2, x.size(-2)) @ x],
    "conv2d": lambda x: F.conv2d(x, torch.ones(2, x.size(-3), 1, 1)),
    "conv1d": lambda x: F.conv1d(x[0], torch.ones(2, x.size(-2), 1)),
    "conv_transpose1d": lambda x: F.conv_transpose1d(x[0], torch.ones(x.size(-2), 4, 4)),
    "round": lambda x: [x.round(decimals=1), x.half().round(decimals=-1)],
    "pool": lambda x: [F.max_pool2d(x, 1), F.avg_pool2d(x, 1)],
    "adaptive_pool": lambda x: [F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, 2)],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}


def _layouts(shape):
    """Every third order of the dimensions, dense and with gaps."""
    for order in list(itertools.permutations(range(len(shape))))[::3]:
        for gap in (1, 2):
            stored = [shape[dim] for dim in order]
            values = torch.arange(torch.Size(stored).numel() * gap) % 5 / 2 + 0.5
            yield values.view(*stored, gap)[..., 0].movedim(tuple(range(len(shape))), order)
    if len(shape) == 4:
        yield torch.ones(shape).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", _CALLS)
def test_strides(checker, name):
    for shape in _SHAPES:
        if name == "attention" and 0 in shape and torch.__version__ < "2.13":
            continue  # With no heads, torch 2.11's own kernel divides by zero.
        for tensor in _layouts(shape):
            checker.compare(_CALLS[name], [tensor])
    checker.assert_agreed()
    assert checker.counts["native"] > 0
