"""int8 and int4 weights: their speed, against torch in float32."""

import argparse
import copy
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from timeit import Timer
from typing import Any

import torch
import torch.nn.functional as F

import remotetensor as rt
from benchmarks import ceilings, experts, workloads
from benchmarks.models import SMOLLM
from benchmarks.suite import Row, Section, below_floor, joined, timing_cells
from remotetensor.cli.display import format_seconds
from remotetensor.cli.timing import median_seconds
from remotetensor.cli.workload import Workload
from remotetensor.testing.agreement import relative_error

QUANTIZE_SECONDS = 10
MATMUL_TOLERANCE = 2e-2  # Rounding normal inputs to 8 bits accounts for about 6e-3.
BATCHES = (2, 4, 5, 8, 9, 16)


def _quantized(plain: Workload, format: str) -> tuple[Workload, float]:
    """A quantized copy, and how long quantizing it took."""
    model = copy.deepcopy(plain.model)
    start = time.perf_counter()
    rt.accelerate(model, weights=format)
    return replace(plain, model=model), time.perf_counter() - start


@dataclass(frozen=True)
class Generation:
    name: str  # The format.
    floor: float

    def measure(self, seconds: float) -> Row:
        plain = workloads.generation(SMOLLM)
        ours, quantize_seconds = _quantized(plain, self.name)
        theirs, own = median_seconds([Timer(plain.run), Timer(ours.run)], seconds)
        cells = timing_cells(theirs, own) | {
            "Floor": f"{self.floor}x",
            "Tokens/s": f"{workloads.NEW_TOKENS / own:.0f}",
            "Quantizing": format_seconds(quantize_seconds),
        }
        slow = f"over {QUANTIZE_SECONDS} s" if quantize_seconds > QUANTIZE_SECONDS else ""
        return Row(cells, joined(below_floor(theirs / own, self.floor), slow))


def cold_copies(weight: Any) -> Iterator[torch.Tensor]:
    """Copies without end, each of which has left the caches when its turn comes again."""
    count = max(2, math.ceil(ceilings.cold_bytes() / weight.packed.nbytes))
    return itertools.cycle([copy.deepcopy(weight) for _ in range(count)])


def linear_timer(x: torch.Tensor, weights: Iterator[torch.Tensor]) -> Timer:
    return Timer("F.linear(x, next(weights))", globals={"F": F, "x": x, "weights": weights})


@dataclass(frozen=True)
class OneRow:
    format: str
    shape: tuple[int, int]
    floor: float

    @property
    def name(self) -> str:
        return f"{self.format} {self.shape[0]}x{self.shape[1]}"

    def measure(self, seconds: float) -> Row:
        weight, x = rt.quantize(torch.randn(self.shape), self.format), torch.randn(1, self.shape[1])
        with rt.strict():
            error = relative_error(F.linear(x, weight), F.linear(x, weight.to_torch()))
        size, cold = weight.packed.nbytes, ceilings.cold_bytes()
        # The ceiling is taken in turns with the kernel, because it drifts with the machine's load.
        data = rt.ones(cold // 4)
        contenders = [Timer(data.sum), linear_timer(x, cold_copies(weight))]
        reading, own = median_seconds(contenders, seconds)
        share = (size / own) / (cold / reading)
        cells = {
            "Call": format_seconds(own),
            "Rate": f"{size / own / 1e9:.1f} GB/s",
            "Plain reads": f"{cold / reading / 1e9:.1f} GB/s",
            "Share": f"{share:.0%}",
            "Floor": f"{self.floor:.0%}",
        }
        shortfall = f"under {self.floor:.0%}" if share < self.floor else ""
        return Row(cells, shortfall, error < MATMUL_TOLERANCE)


@dataclass(frozen=True)
class FewRows:
    format: str
    shape: tuple[int, int]

    @property
    def name(self) -> str:
        return f"{self.format} {self.shape[0]}x{self.shape[1]}"

    def measure(self, seconds: float) -> Row:
        weight = rt.quantize(torch.randn(self.shape), self.format)
        inputs = [torch.randn(rows, self.shape[1]) for rows in (1, *BATCHES)]
        with rt.strict():
            error = max(
                relative_error(F.linear(x, weight), F.linear(x, weight.to_torch())) for x in inputs
            )
        weights = cold_copies(weight)
        one, *several = median_seconds([linear_timer(x, weights) for x in inputs], seconds)
        costs = zip(BATCHES, several, strict=True)
        cells = {"1 row": format_seconds(one)} | {f"{n} rows": f"{t / one:.2f}x" for n, t in costs}
        return Row(cells, "", error < MATMUL_TOLERANCE)


def sections(options: argparse.Namespace) -> list[Section]:
    shapes = [(49152, 576), (4096, 4096), (3072, 768), (1536, 576)]
    floors = {"int8": 0.85, "int4": 0.7}
    return [
        Section(
            "Quantized SmolLM2-135M generate",
            [Generation("int8", 2.0), Generation("int4", 2.2)],
            seconds=15,
        ),
        Section(
            "Quantized one-row kernel",
            [OneRow(format, shape, floor) for format, floor in floors.items() for shape in shapes],
            seconds=1.5,
            caption="Whole calls of F.linear from Python, on weights that come from memory. "
            '"Share" is their rate over that of summing a buffer too large for the caches.',
        ),
        Section(
            "Quantized few-row kernel",
            [FewRows(format, shape) for format in floors for shape in shapes[1::2]],
            seconds=2,
            caption="The same calls with more rows, as multiples of one row's time.",
        ),
        experts.SECTION,
    ]
