"""What `rt.npu.estimate` gives: a compiled graph's simulated time, and where it goes."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from remotetensor.backend.device import Usage
from remotetensor.backend.npu.compiler.fusion import fuse
from remotetensor.backend.npu.compiler.ir import Operation, Recording
from remotetensor.backend.npu.compiler.schedule import Schedule, Step
from remotetensor.backend.sizes import format_size
from remotetensor.profiler.chrome_trace import chrome_trace
from remotetensor.profiler.usage import Event

_SHOWN = 4


class Estimate:
    """One call of a model that is compiled for the NPU. Every time is simulated, in seconds."""

    def __init__(self, recording: Recording, weights: str | None) -> None:
        layers = fuse(recording)
        schedule = Schedule(layers, recording.outputs, weights)
        steps = self._steps = schedule.steps
        self.simulated_seconds = sum(step.seconds for step in steps)
        self.parts = {
            "matrix units": sum(step.array_seconds for step in steps),
            "vector units": sum(step.vector_seconds for step in steps),
            "waiting for memory": sum(step.waiting_seconds for step in steps),
            "overheads": sum(step.overhead_seconds for step in steps),
            "host": sum(step.host_seconds for step in steps),
        }
        self.operations = _totals((step.name, step.seconds) for step in steps)
        self.modules = _totals((name, step.seconds) for step in steps for name in step.modules)
        """Each includes its submodules. The outermost is named by its class."""
        self.layers = len(layers)
        """How many are left after fusion."""
        self.multiply_adds = sum(step.multiply_adds for step in steps)
        self.dma_bytes = round(sum(step.dma_bytes for step in steps))
        self.weight_bytes = schedule.weight_bytes

        operations = [operation for layer in layers for operation in layer.operations]
        self.breaks: dict[str, int] = Counter(
            f"{operation.name}: {operation.host_reason}"
            for operation in operations
            if operation.host_reason
        )
        """Why the graph ends early and the host takes over, and how often."""
        self.overflow = next((_where(x) for x in operations if x.overflows), None)
        """The first operation whose numbers float16 cannot hold."""

    def caveats(self) -> list[str]:
        """Why the model cannot be deployed as it is."""
        lines = []
        if not self.layers:
            lines.append(
                "Nothing was timed but the launch. A graph leaves out what depends on no tensor "
                "among its arguments, and what other threads compute."
            )
        if self.overflow:
            lines.append(
                f"It overflows float16, first at {self.overflow}. Its results would be wrong."
            )
        if self.breaks:
            lines.append(
                "It does not compile to one graph. The time is for the path that these inputs "
                "took, and leaves out the host's own arithmetic:"
            )
            commonest = Counter(self.breaks).most_common(_SHOWN)
            lines += [f"  {reason} (x{count})" for reason, count in commonest]
        if len(self.breaks) > _SHOWN:
            lines.append(f"  and {len(self.breaks) - _SHOWN} other places")
        return lines

    def breakdown(self) -> list[str]:
        names = [name for step in self._steps for name in step.modules[1:]]
        parents = {name for step in self._steps for name in step.modules[:-1]}
        leaves = {name: self.modules[name] for name in names if name not in parents}
        lines = [
            f"Hardware: {self._shares(self.parts, _SHOWN)}",
            f"Operations: {self._shares(self.operations, _SHOWN)}",
        ]
        return [*lines, f"Modules: {self._shares(leaves, 2)}"] if leaves else lines

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the simulated timeline, for ui.perfetto.dev."""
        events = [Event(step.name, step.modules, self._usage(step)) for step in self._steps]
        Path(path).write_text(json.dumps(chrome_trace([], events, 0)))

    def __str__(self) -> str:
        headline = (
            f"{self.simulated_seconds * 1e3:.3f} ms, simulated: {self.layers} layers, "
            f"{format_size(self.weight_bytes)} of weights"
        )
        return "\n".join([headline, *self.caveats(), *self.breakdown()])

    def _shares(self, seconds: Mapping[str, float], count: int) -> str:
        ranked = sorted((name for name in seconds if seconds[name]), key=lambda x: -seconds[x])
        return ", ".join(f"{x} {seconds[x] / self.simulated_seconds:.0%}" for x in ranked[:count])

    def _usage(self, step: Step) -> Usage:
        return Usage(
            seconds=step.seconds,
            launch_seconds=step.overhead_seconds,
            compute_seconds=step.array_seconds + step.vector_seconds,
            dma_seconds=step.dma_seconds,
            to_device_seconds=0.0,
            to_host_seconds=0.0,
            host_seconds=step.host_seconds,
            launches=0,
            multiply_adds=step.multiply_adds,
            host_multiply_adds=0,
            dma_bytes=round(step.dma_bytes),
            bytes_to_device=0,
            bytes_to_host=0,
            peak_memory=self.weight_bytes,
        )


def _totals(charges: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, seconds in charges:
        totals[name] += seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _where(operation: Operation) -> str:
    return f"{operation.name} in {operation.modules[-1]}" if operation.modules else operation.name
