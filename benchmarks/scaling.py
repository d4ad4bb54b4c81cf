"""The models of `random-models` again, on 1, 2, 4, 8... threads: each count below torch's."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from benchmarks import random_models
from benchmarks.suite import Benchmark, Row, Section


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class OnThreads:
    benchmark: Benchmark
    count: int

    @property
    def name(self) -> str:
        return self.benchmark.name

    def measure(self, seconds: float) -> Row:
        with threads(self.count):
            return self.benchmark.measure(seconds)


def sections(options: argparse.Namespace) -> list[Section]:
    """The most first, since those are the quickest."""
    counts = [1 << power for power in range((torch.get_num_threads() - 1).bit_length())]
    return [
        Section(
            f"Random weights, {count} thread{'s' * (count > 1)}",
            [OnThreads(benchmark, count) for benchmark in random_models.benchmarks()],
            random_models.SECONDS,
        )
        for count in reversed(counts)
    ]
