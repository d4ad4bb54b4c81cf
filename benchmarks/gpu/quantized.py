"""`F.linear` on quantized weights of real layers, beside the two things that torch could do."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import remotetensor as rt
from benchmarks.gpu.target import Target
from benchmarks.suite import Row, Section, below_floor
from remotetensor.cli.display import format_seconds
from remotetensor.testing.agreement import relative_error

# Outputs by inputs, from SmolLM2-135M, BERT-base, Llama 3.2 1B and Llama 3 8B.
LAYERS = [
    (576, 576),
    (1536, 576),
    (768, 3072),
    (8192, 2048),
    (4096, 4096),
    (14336, 4096),
    (4096, 14336),
]
ROWS = (1, 2, 4, 8, 16, 32, 64)
TOLERANCE = 2e-2  # A bfloat16 result accounts for 2e-3, and 8-bit activations for 6e-3.


@lru_cache(1)
def _cold_weights(target: Target, format: str, shape: tuple[int, int]) -> tuple[list[Any], ...]:
    """Copies of a weight, dequantized and quantized: each list is more than the caches hold."""
    quantized = rt.quantize(target.randn(*shape), format, target.device)
    plain = quantized.to_torch()
    return tuple(
        [copy.deepcopy(weight) for _ in range(math.ceil(target.cold_bytes / size))]
        for weight, size in ((plain, plain.nbytes), (quantized, quantized.packed.nbytes))
    )


def _dequantizing_linear(x: Tensor, weight: Any) -> Tensor:
    return F.linear(x, weight.to_torch())


def _through_all(linear: Callable[..., Tensor], x: Tensor, weights: list[Any]) -> None:
    for weight in weights:
        linear(x, weight)


@dataclass(frozen=True)
class Matmul:
    target: Target
    format: str
    shape: tuple[int, int]
    rows: int

    @property
    def name(self) -> str:
        return f"{self.rows} x {self.shape[1]}"

    @torch.no_grad()
    def measure(self, seconds: float) -> Row:
        target, x = self.target, self.target.randn(self.rows, self.shape[1])
        plain, quantized = _cold_weights(target, self.format, self.shape)
        with rt.profile() as profile:
            result = F.linear(x, quantized[-1])
        error = relative_error(result, F.linear(x.float(), plain[0].float()))
        ways: list[tuple[Callable[..., Tensor], list[Any]]]
        ways = [(F.linear, plain), (_dequantizing_linear, quantized), (F.linear, quantized)]
        calls = [target.without_launches(partial(_through_all, f, x, each)) for f, each in ways]
        in_floats, dequantizing, ours = (
            total / len(weights)
            for total, (_, weights) in zip(target.seconds(calls, seconds), ways, strict=True)
        )
        cells = {
            "bfloat16": format_seconds(in_floats),
            "Dequantizing": format_seconds(dequantizing),
            "Ours": format_seconds(ours),
            "Over bfloat16": f"{in_floats / ours:.2f}x",
            "Over dequantizing": f"{dequantizing / ours:.2f}x",
            "Share": f"{quantized[0].packed.nbytes / ours / target.copy_bandwidth:.0%}",
            "Matmul": "torch's" if profile.fallback else "ours",
            "Error": f"{error:.0e}",
        }
        return Row(cells, below_floor(dequantizing / ours, 0.95), error < TOLERANCE)


def sections(target: Target) -> list[Section]:
    caption = (
        "bfloat16 inputs and cold weights, replayed from a CUDA graph. `bfloat16` is torch's "
        "matmul on floats, and `Dequantizing` adds our kernel that makes them. The share is of "
        "the copy bandwidth, counting the packed weight."
    )
    shapes = [(target.size(outputs), target.size(inputs)) for outputs, inputs in LAYERS]
    return [
        Section(
            f"{format} weight of {shape[0]} x {shape[1]}",
            [Matmul(target, format, shape, rows) for rows in ROWS],
            seconds=0.05,
            caption=caption if (format, shape) == ("int4", shapes[0]) else "",
        )
        for format in ("int4", "int8")
        for shape in shapes
    ]
