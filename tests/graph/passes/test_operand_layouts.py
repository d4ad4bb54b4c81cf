"""Random fused layers, each of whose operands has a random layout, against the same eager calls."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from common import assert_close

import remotetensor as rt
from graph.support import WAYS

ACTIVATIONS = [lambda x: x, torch.relu, F.silu, lambda x: x.clamp(-1, 2) * 2]


class Case:
    """A function of `inputs`. Its other operands are constants, or views that it takes itself."""

    def __init__(self, seed, dtype, device):
        self.choices, self.dtype, self.device = random.Random(seed), dtype, device
        torch.manual_seed(seed)
        self.inputs = []
        self.body = self.choices.choice([self.matmuls, self.matmuls, self.convolution, self.rows])()

    def __call__(self, *inputs):
        return self.body(inputs)

    def pick(self, *options):
        return self.choices.choice(options)

    def layout(self, shape):
        """The shape of some memory, and how to get a view of `shape` from it."""
        order = self.choices.sample(range(len(shape)), len(shape)) if self.pick(0, 1) else None
        order = order or list(range(len(shape)))
        stored, index = [], []
        for dim in order:
            start, step = self.pick(0, 0, 1), self.pick(1, 1, 1, 2, 3)
            size = self.pick(*[shape[dim]] * 5, 1)
            stored.append(start + size * step)
            index.append(slice(start, None, step))
        back, index = [order.index(dim) for dim in range(len(shape))], tuple(index)
        return stored, lambda memory: memory[index].permute(back).expand(shape)

    def operand(self, *shape, scale=1.0, is_input=None, dtype=None):
        """A function that gives it, from the graph's inputs."""
        stored, view = self.layout(shape)
        memory = torch.randn(stored) * scale
        memory = memory > -1 if dtype is torch.bool else memory.to(dtype or self.dtype)
        if self.device != "cpu":
            memory = rt.RemoteTensor.from_torch(memory, self.device)
        if self.pick(0, 1):
            memory, view = view(memory), lambda x: x
        if not (self.pick(0, 1) if is_input is None else is_input):
            return lambda inputs: view(memory)
        position = len(self.inputs)
        self.inputs.append(memory)
        return lambda inputs: view(inputs[position])

    def maybe(self, *shape):
        return self.operand(*shape) if self.pick(0, 1) else lambda inputs: None

    def epilogue(self, shape, channel):
        """Steps that a matmul can absorb, and near misses."""
        shapes = [channel, channel, channel, shape, shape, shape[1:], (*shape[:-1], 1), (1,)]
        steps = [
            (
                self.pick(torch.add, torch.add, torch.mul),
                self.operand(*self.pick(*shapes), dtype=dtype),
            )
            for dtype in self.choices.choices(
                [None, torch.float32], [7, 1], k=self.pick(0, 1, 2, 3)
            )
        ]
        activation = self.pick(*ACTIVATIONS)

        def apply(y, inputs):
            for step, operand in steps:
                y = step(y, operand(inputs))
            return activation(y)

        return apply

    def matmul(self, leading, depth):
        width, kind = self.pick(1, 16, 37, 70, depth), self.pick(None, "int8", "int4")
        if kind:
            values = (torch.randn(width, depth) / math.sqrt(depth)).to(self.dtype)
            matrix = rt.quantize(values, kind, self.device)
            weight = lambda inputs: matrix  # noqa: E731
        else:
            weight = self.operand(width, depth, scale=depth**-0.5, is_input=False)
        bias, epilogue = self.maybe(width), self.epilogue((*leading, width), (width,))
        is_own_residual = width == depth and self.pick(0, 1)

        def apply(x, inputs):
            y = F.linear(x, weight(inputs), bias(inputs))
            return epilogue(y + x if is_own_residual else y, inputs)

        return apply

    def matmuls(self):
        leading, depth = self.pick((1,), (3,), (13,), (2, 5)), self.pick(8, 33, 64)
        x = self.operand(*leading, depth, is_input=True)
        layers = [self.matmul(leading, depth) for _ in range(self.pick(1, 1, 3))]
        return lambda inputs: [layer(shared, inputs) for shared in [x(inputs)] for layer in layers]

    def convolution(self):
        channels, taps = self.pick(3, 16, 32), self.pick(1, 3, 3)
        groups, size = self.pick(1, 1, channels), self.pick((12, 13), (5, 1), (1, 6))
        filters = channels if groups > 1 else self.pick(4, 16, 32)
        x = self.operand(2, channels, *size, is_input=True)
        fan_in = channels // groups * taps * taps
        weight = self.operand(
            filters, channels // groups, taps, taps, scale=fan_in**-0.5, is_input=False
        )
        bias, epilogue = self.maybe(filters), self.epilogue((2, filters, *size), (filters, 1, 1))
        norm = [self.operand(filters) for _ in range(self.pick(0, 4))]

        def apply(inputs):
            y = F.conv2d(x(inputs), weight(inputs), bias(inputs), 1, taps // 2, 1, groups)
            if norm:
                mean, spread, *affine = (operand(inputs) for operand in norm)
                y = F.batch_norm(y, mean, spread.abs() + 1, *affine)
            return epilogue(y, inputs)

        return apply

    def rows(self):
        shape = (2, 3, self.pick(1, 9), self.pick(6, 34))
        x, other = self.operand(*shape, is_input=True), self.operand(*shape[self.pick(0, 2, 3) :])
        mask = self.operand(*shape[self.pick(0, 2, 3) :], dtype=torch.bool)
        weight, bias = self.operand(shape[-1]), self.operand(shape[-1])
        scores = self.operand(*(*shape[:-1], shape[-2])[self.pick(0, 2) :])

        def apply(inputs):
            y = (x(inputs) * other(inputs)).masked_fill(mask(inputs), -2).softmax(-1)
            y = F.layer_norm(y + x(inputs), shape[-1:], weight(inputs), bias(inputs), 0.1)
            return y, F.scaled_dot_product_attention(x(inputs), y, x(inputs), scores(inputs))

        return apply


def check(seed, way, dtype, device):
    case = Case(seed, dtype, device)
    expected = case(*case.inputs)
    run = WAYS[way](case, *case.inputs)
    with rt.profile() as profile:
        actual = run(*case.inputs)
    tolerance = 1e-3 if (dtype, device) == (torch.float32, "cpu") else 0.1
    try:
        assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        assert profile.native
        assert device != "cpu" or "linear" not in profile.fallback
    except AssertionError as error:
        raise AssertionError(f"seed {seed}:\n{run}") from error


SETTINGS = [(torch.float32, "cpu")] * 3 + [(torch.bfloat16, "cpu"), (torch.float32, "npu")]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scale", [1, pytest.param(8, marks=pytest.mark.slow)])
@torch.no_grad()
def test_fused_kernels_read_any_layout(way, scale):
    first = 10_000 * list(WAYS).index(way) + 1000 * scale
    count = 1 if "dynamic" in way else 5 if "compiled" in way else 10 if scale == 1 else 40
    for seed in range(first, first + scale * count):
        check(seed, way, *SETTINGS[seed % len(SETTINGS)])
