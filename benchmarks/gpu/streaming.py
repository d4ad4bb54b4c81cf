"""A model larger than its budget, against the bandwidth of the link that its weights cross."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import remotetensor as rt
from benchmarks.gpu.target import Target
from benchmarks.suite import Row, Section, below_floor, timing_cells
from remotetensor.backend import get_device
from remotetensor.backend.sizes import format_size
from remotetensor.cli.display import format_seconds
from remotetensor.testing.agreement import model_tolerance, relative_error

# The feed-forward layers of Llama 3.2 1B and Llama 3 8B, 32 and 112 MiB each.
WIDTHS = [(2048, 8192), (4096, 14336)]
LAYERS, LAYERS_THAT_FIT = 12, 4


def _by_hand(x: Tensor, weights: list[Tensor]) -> Tensor:
    """Plain torch, which sends over the weights that are not there."""
    for weight in weights:
        x = F.linear(x, weight.to(x.device, non_blocking=True))
    return x


@dataclass(frozen=True)
class Stack:
    target: Target
    widths: tuple[int, int]
    rows: int

    @property
    def name(self) -> str:
        return f"{self.rows} x {self.widths[0]}, layers of {self.widths[0]} x {self.widths[1]}"

    @torch.no_grad()
    def measure(self, seconds: float) -> Row:
        target = self.target
        shapes = [self.widths[::-1], self.widths] * (LAYERS // 2)
        resident = [target.randn(outputs, inputs) / inputs**0.5 for outputs, inputs in shapes]
        model = nn.Sequential(*(nn.Linear(*s[::-1], bias=False, device="meta") for s in shapes))
        for layer, weight in zip(model, resident, strict=True):
            layer.weight = nn.Parameter(weight.to("cpu", copy=True))
        rt.accelerate(model, target.device, max_memory=LAYERS_THAT_FIT * resident[0].nbytes)

        is_streamed = [isinstance(weight, rt.OffloadedWeight) for weight in model.parameters()]
        pairs = zip(resident, is_streamed, strict=True)
        waiting = [target.pinned(weight.cpu()) if away else weight for weight, away in pairs]
        x = target.randn(self.rows, self.widths[0])
        model(x)  # The order of use is learned in the first pass.
        calls = [partial(_by_hand, x, resident), partial(_by_hand, x, waiting), partial(model, x)]
        in_memory, by_hand, ours = target.seconds(calls, seconds)
        error = relative_error(model(x), _by_hand(x, resident))
        moved = sum(is_streamed) * resident[0].nbytes
        cells = timing_cells(by_hand, ours) | {
            "All resident": format_seconds(in_memory),
            "Streamed": format_size(moved),
            "Of the link": f"{moved / ours / target.link_bandwidth:.0%}",
            "Error": f"{error:.0e}",
        }
        tolerance = model_tolerance(get_device(target.device), [x.dtype])
        return Row(cells, below_floor(by_hand / ours, 0.95), error < tolerance)


def sections(target: Target) -> list[Section]:
    caption = (
        f"One pass through {LAYERS} bfloat16 layers, with `max_memory` for {LAYERS_THAT_FIT}. "
        "torch sends the same weights from pinned memory, each just before its use."
    )
    stacks = [
        Stack(target, (target.size(narrow), target.size(wide)), target.size(rows))
        for narrow, wide in WIDTHS
        for rows in (1, 8192)
    ]
    return [Section("Streamed weights", stacks, 0.5, caption)]
