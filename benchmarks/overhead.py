"""What a call costs when there is next to nothing to compute."""

import argparse
from dataclasses import dataclass

import torch

import remotetensor as rt
from benchmarks.statements import fallback_row, measure_statement
from benchmarks.suite import Row, Section
from remotetensor.cli.display import format_seconds

LIMITS = {"native": 2.0, "view": 2.0, "metadata": 2.0, "fallback": 2.5}


@dataclass(frozen=True)
class Call:
    kind: str
    statement: str

    @property
    def name(self) -> str:
        return f"{self.kind} `{self.statement}`"

    def measure(self, seconds: float) -> Row:
        operands = {"a": torch.randn(4, 4), "b": torch.randn(4, 4)}
        try:
            result = measure_statement(
                self.statement, operands, seconds, must_be_native=self.kind != "fallback"
            )
        except rt.FallbackError as error:
            return fallback_row(error)
        cost, limit = result.our_seconds / result.torch_seconds, LIMITS[self.kind]
        cells = {
            "torch": format_seconds(result.torch_seconds),
            "Ours": format_seconds(result.our_seconds),
            "Ours / torch": f"{cost:.2f}x",
            "Limit": f"{limit}x",
        }
        return Row(cells, f"over {limit}x" if cost > limit else "", result.agrees)


CALLS = [
    Call("native", "a + b"),
    Call("native", "torch.add(a, b)"),
    Call("native", "F.relu(a)"),
    Call("native", "F.linear(a, b)"),
    Call("view", "a.view(16)"),
    Call("view", "a.transpose(0, 1)"),
    Call("view", "a[0]"),
    Call("metadata", "a.shape"),
    Call("fallback", "a.flip(0)"),
    Call("fallback", "a.cummax(-1)"),
    Call("fallback", "a.tril()"),
]


def sections(options: argparse.Namespace) -> list[Section]:
    caption = "On 4x4 float32 tensors. Lower is better."
    return [Section("Overhead", CALLS, seconds=0.5, caption=caption)]
