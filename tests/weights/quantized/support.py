"""Small models, and the reference for a quantized one: plain torch on its dequantized weights."""

import copy

import pytest
import torch
from common import randn, relative_error
from torch import nn

import remotetensor as rt
from remotetensor.backend import host
from remotetensor.weights.quantized import packing

each_format = pytest.mark.parametrize("format", ["int8", "int4"])

# Activations are rounded to 16 bits, and for large matrices they may be rounded to 8.
TOLERANCE = {torch.float32: 3e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
LARGE, TOLERANCE_IF_LARGE = 1 << 16, 1e-2


def assert_near(actual, expected, weights=0):
    assert actual.dtype == expected.dtype
    tolerance = max(TOLERANCE[expected.dtype], TOLERANCE_IF_LARGE * (weights >= LARGE))
    assert relative_error(actual, expected) < tolerance


def random_blocks(format, rows, cols):
    """With every code, and scales of both signs."""
    generator, (lowest, highest) = torch.Generator().manual_seed(0), format.codes
    codes = torch.randint(lowest, highest + 1, (rows, cols), generator=generator, dtype=torch.int8)
    scales, noise = torch.randn(2, rows, -(-cols // 32), generator=generator)
    zeros = ((lowest + highest) / 2 + 2 * noise).round()
    offsets = {"none": None, "added": -zeros * scales, "zero_points": zeros}[format.offsets]
    offsets = None if offsets is None else offsets.to(format.factors)
    return packing.Blocks(format, codes, scales.to(format.factors), offsets)


def weight_of(blocks):
    packed, shape = packing.pack(blocks), blocks.codes.shape
    return rt.QuantizedWeight.of_packed(
        packed, blocks.format.name, shape, torch.float32, False, host()
    )


class Conv1D(nn.Module):
    """As in transformers: the weight is [inputs, outputs]."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf = nf
        self.weight = nn.Parameter(torch.randn(nx, nf) / nx**0.5)
        self.bias = nn.Parameter(torch.randn(nf))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(*x.shape[:-1], -1)


class Network(nn.Module):
    """Every kind of layer and tensor, in sizes that are not whole blocks. Takes `TOKENS`."""

    def __init__(self, width=40):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.up = nn.Linear(width, 75)
        self.down = Conv1D(width, 75)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 50, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("steps", torch.tensor(3))
        # Once transformers has patched `linspace`, a default device may no longer reach it.
        gain = torch.linspace(1, 2, width, device=self.steps.device)
        self.register_buffer("gain", gain, persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens) * self.gain
        return self.head(self.norm(x + self.down(self.up(x).relu())))


TOKENS = torch.tensor([[1, 49, 7, 0, 16], [3, 3, 31, 32, 48]])


def network(seed=0, **options):
    torch.manual_seed(seed)
    return Network(**options)


def quantized(format="int8", device=None):
    return rt.accelerate(network(), device, weights=format)


def dequantized(model):
    return rt.restore(copy.deepcopy(model))


def formats(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: p.format for name, p in named if isinstance(p, rt.QuantizedWeight)}


def correlated_inputs(count, cols):
    """A few directions carry most of them, and their columns differ in size."""
    shared = randn(count, 6, seed=1) @ randn(6, cols, seed=2)
    return (shared + 0.5 * randn(count, cols, seed=3)) * randn(cols, seed=4).exp()


def moments_of(x, kind):
    return x.square().mean(0) if kind == "squares" else x.T @ x / len(x)
