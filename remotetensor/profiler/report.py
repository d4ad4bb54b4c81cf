"""What `rt.profile()` gives: the counts and costs, as attributes, a table or a trace."""

import json
import os
from collections import Counter, defaultdict
from pathlib import Path

from remotetensor.backend.device import Usage
from remotetensor.backend.sizes import format_size
from remotetensor.profiler.chrome_trace import chrome_trace
from remotetensor.profiler.module_stack import ModuleStack
from remotetensor.profiler.usage import Cost, Event


class Profile(Cost):
    """What ran inside `profile()`. Views and metadata are not counted.

    Times, bytes and memory are those of the simulated NPUs: other devices add nothing to them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.native: dict[str, int] = Counter()
        """Calls that our kernels ran, by operation."""
        self.fallback: dict[str, int] = Counter()
        """Calls that torch ran, by operation."""
        self.reasons: dict[str, dict[str, int]] = defaultdict(Counter)
        """For each operation in `fallback`, its calls by reason."""
        self.operations: dict[str, Cost] = {}
        self.modules: dict[str, Cost] = {}
        """Each includes its submodules. The outermost is named by its class."""
        self._events: list[Event] = []
        self._stack = ModuleStack()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the simulated timeline, for ui.perfetto.dev."""
        Path(path).write_text(json.dumps(chrome_trace(self._events)))

    def count_call(self, name: str, reason: str | None) -> None:
        if reason is None:
            self.native[name] += 1
        else:
            self.fallback[name] += 1
            self.reasons[name][reason] += 1

    def charge(self, name: str, usage: Usage) -> None:
        modules = self._stack.current()
        self._events.append(Event(name, modules, usage))
        self.add(usage)
        self.operations.setdefault(name, Cost()).add(usage)
        for module in modules:
            self.modules.setdefault(module, Cost()).add(usage)

    def __str__(self) -> str:
        rows = [(name, count, "native") for name, count in self.native.items()]
        rows += [
            (name, count, f"torch: {reason}")
            for name, reasons in self.reasons.items()
            for reason, count in reasons.items()
        ]
        rows.sort(key=lambda row: (row[2] != "native", -row[1], row[0]))
        table = [("operation", "calls", "ran in"), *rows]
        width = max(len(name) for name, _, _ in table)
        lines = [f"{name:<{width}}  {count:>7}  {place}" for name, count, place in table]
        lines.append(f"{sum(self.native.values())} native, {sum(self.fallback.values())} in torch")
        if self._events:
            lines += ["", *_cost_table({**self.operations, "total": self})]
        return "\n".join(lines)


def _cost_table(costs: dict[str, Cost]) -> list[str]:
    table = [["on the NPU", "simulated time", "to device", "to host", "peak memory"]]
    for name, cost in sorted(costs.items(), key=lambda item: item[1].simulated_seconds):
        sizes = map(format_size, (cost.bytes_to_device, cost.bytes_to_host, cost.peak_memory))
        table.append([name, f"{cost.simulated_seconds * 1e3:.3f} ms", *sizes])
    width = max(len(row[0]) for row in table)
    return [row[0].ljust(width) + "".join(cell.rjust(16) for cell in row[1:]) for row in table]
