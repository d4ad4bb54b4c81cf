"""What `simulate_cuda` adds to plain torch's time."""

import argparse
import copy
import statistics
import time
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module

from benchmarks.suite import Row, Section
from benchmarks.workloads import MINILM, pretrained
from remotetensor.cli.display import format_seconds
from remotetensor.cli.timing import MIN_ROUNDS
from remotetensor.cli.workload import Inputs, infer
from remotetensor.testing import simulate_cuda
from remotetensor.testing.agreement import FLOAT32_TOLERANCE, relative_error

CALLS_PER_TURN = 3


@dataclass(frozen=True)
class SimulationBenchmark:
    batch: int
    length: int
    ceiling: float | None = None

    @property
    def name(self) -> str:
        return f"all-MiniLM-L6-v2 {self.batch}x{self.length}"

    def measure(self, seconds: float) -> Row:
        """The two take turns, and torch's are outside any simulation."""
        workload = pretrained(MINILM, self.batch, self.length)
        plain: list[float] = []
        simulated: list[float] = []

        def turn(model: Module, inputs: Inputs, samples: list[float]) -> Tensor:
            output: Any = infer(model, inputs)  # The warm-up.
            for _ in range(CALLS_PER_TURN):
                start = time.perf_counter()
                infer(model, inputs)
                samples.append(time.perf_counter() - start)
            result: Tensor = output.last_hidden_state
            return result

        while len(plain) < MIN_ROUNDS * CALLS_PER_TURN or sum(plain + simulated) < seconds:
            expected = turn(workload.model, workload.inputs, plain)
            model = copy.deepcopy(workload.model)
            with simulate_cuda():
                inputs = {name: x.cuda() for name, x in workload.inputs.items()}
                result = turn(model.cuda(), inputs, simulated)
                was_on_gpu = result.is_cuda
        ours, torchs = statistics.median(simulated), statistics.median(plain)
        cells = {
            "torch": format_seconds(torchs),
            "Under simulate_cuda": format_seconds(ours),
            "Over torch": f"{ours / torchs:.2f}x",
        }
        is_slow = self.ceiling is not None and ours > self.ceiling * torchs
        agrees = was_on_gpu and relative_error(result, expected) <= FLOAT32_TOLERANCE
        return Row(cells, f"over {self.ceiling}x" if is_slow else "", agrees)


def sections(options: argparse.Namespace) -> list[Section]:
    benchmarks = [SimulationBenchmark(16, 64, ceiling=1.5), SimulationBenchmark(1, 16)]
    caption = "The host's time for a forward pass. It says nothing of a real GPU's."
    return [Section("Simulated CUDA", benchmarks, seconds=5, caption=caption)]
