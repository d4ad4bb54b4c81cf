"""What `rt.profile()` gives: the counts and costs, as attributes, a table or a trace."""

import json
import os
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from torch.nn import Module

from remotetensor.backend.device import Usage
from remotetensor.profiler import tables
from remotetensor.profiler.chrome_trace import chrome_trace
from remotetensor.profiler.module_stack import ModuleStack, Origin
from remotetensor.profiler.usage import Cost, Event, ModuleCost, Site, Span

# Of each timeline, so that a profile can stay open for good. The sums lose nothing.
_EVENTS_KEPT = 50_000


class Profile(Cost):
    """What ran inside `profile()`. Views and metadata are not counted.

    `seconds` are measured on this machine, for every device. `simulated_seconds`, the bytes and
    the memory are those of the simulated NPUs: other devices add nothing to them.

    Three entries of `operations` are neither native nor fallbacks: `backward` is autograd and
    torch's gradient formulas, `transfer` copies to another device, and `stream` reads offloaded
    weights. A fused step belongs to the module of its matmul, or else of its last operation. On a
    GPU each call waits for the stream, so the host and the GPU no longer overlap.

    The profile's own work is left out, but it disturbs the caches: use `bench` to time a model. A
    trace holds the last 50,000 calls, and the sums cover all of them. Profiles nest.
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
        self.modules: dict[str, ModuleCost] = {}
        """Each includes its submodules. The outermost is named by its class."""
        self.sites: dict[Site, Cost] = {}
        """Measured time by operation, where it ran and, for a fallback, the line that called it."""
        self.other_seconds = 0.0
        """The rest of the block's time, once it has ended: Python, views and plain tensors."""
        self._spans: deque[Span] = deque(maxlen=_EVENTS_KEPT)
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self._stack = ModuleStack()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the measured timeline, and any simulated one, for ui.perfetto.dev."""
        trace = chrome_trace(list(self._spans), list(self._events), self.calls - len(self._spans))
        Path(path).write_text(json.dumps(trace))

    def count_call(self, name: str, reason: str | None) -> None:
        if reason is None:
            self.native[name] += 1
        else:
            self.fallback[name] += 1
            self.reasons[name][reason] += 1

    def measure(
        self, site: Site, running: Sequence[Module], origin: Origin, start: int, end: int, own: int
    ) -> None:
        """The times are in nanoseconds."""
        modules, seconds = self._stack.names(running, origin), own / 1e9
        self._spans.append(Span(site, modules, start, end))
        at_site = self.sites.get(site) or self.sites.setdefault(site, Cost())
        for cost in (at_site, *self._sums_for(site.operation, modules)):
            cost.calls += 1
            cost.seconds += seconds
        if modules:
            self.modules[modules[-1]].own_seconds += seconds

    def charge(self, name: str, running: Sequence[Module], origin: Origin, usage: Usage) -> None:
        modules = self._stack.names(running, origin)
        self._events.append(Event(name, modules, usage))
        for cost in self._sums_for(name, modules):
            cost.add(usage)

    def _sums_for(self, name: str, modules: Sequence[str]) -> list[Cost]:
        return [
            self,
            self.operations.get(name) or self.operations.setdefault(name, Cost()),
            *[self.modules.get(x) or self.modules.setdefault(x, ModuleCost()) for x in modules],
        ]

    def __str__(self) -> str:
        lines = tables.site_table(self.sites, self.seconds)
        counts = f"{sum(self.native.values())} native, {sum(self.fallback.values())} in torch"
        lines.append(f"{counts}: {tables.milliseconds(self.seconds)}")
        if self.other_seconds:
            lines[-1] += f", and {tables.milliseconds(self.other_seconds)} between operations"
        if self.modules:
            lines += ["", *tables.module_table(self.modules, self.seconds)]
        if self._events:
            note = "The times above are this machine's, running the simulator. The NPU would take:"
            lines += ["", note, *tables.simulated_table(self.operations, self)]
        return "\n".join(lines)
