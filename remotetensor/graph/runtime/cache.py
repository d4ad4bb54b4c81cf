"""Keeps the compiled graphs of one function, and chooses among them by key and by guards."""

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from remotetensor.graph.runtime.runner import Capture, Runner


class GraphCache:
    def __init__(self, capacity: int | None = None, show: bool = False) -> None:
        """It keeps the `capacity` graphs that were last used, or else all that are not stale."""
        self._capacity, self._show = capacity, show
        self._runners: dict[Hashable, list[Runner]] = {}  # Replaced whole, so reads take no lock.
        self._clock, self._lock = itertools.count(), threading.RLock()
        self.latest: Runner | None = None

    def get(self, key: Hashable, inputs: Sequence[Any], capture: Callable[[], Capture]) -> Runner:
        """The graph that serves a call. If there is none, it compiles what `capture` gives."""
        found = None
        for runner in self._runners.get(key, ()):
            if not runner.input_guards or all(holds(inputs) for holds in runner.input_guards):
                found = runner
                break
        if found is None or found.is_stale():
            with self._lock:
                found = self._add(key, Runner(capture()), found)
        self.latest, found.last_used = found, next(self._clock)
        return found

    def _add(self, key: Hashable, new: Runner, stale: Runner | None) -> Runner:
        kept = [(k, x) for k, some in self._runners.items() for x in some if x is not stale]
        if self._capacity is None:
            kept = [(k, x) for k, x in kept if not x.is_stale()]
        kept.sort(key=lambda entry: -entry[1].last_used)
        runners: dict[Hashable, list[Runner]] = {}
        for k, runner in [(key, new), *kept][: self._capacity]:
            runners.setdefault(k, []).append(runner)
        self._runners = runners
        if self._show:
            print(new)
        return new
