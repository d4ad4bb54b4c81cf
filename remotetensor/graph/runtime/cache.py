"""Keeps the compiled graphs of one function, and chooses among them by key and by guards."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from remotetensor.graph.runtime.runner import Capture, Runner


class GraphCache:
    def __init__(self, capacity: int | None = None, show: bool = False) -> None:
        """It keeps the `capacity` graphs that were last used, or else all that are not stale."""
        self._capacity, self._show = capacity, show
        self._runners: dict[Hashable, list[Runner]] = {}  # Replaced whole, so reads take no lock.
        self._clock, self._lock = itertools.count(), threading.RLock()
        self.latest: Runner | None = None

    def __iter__(self) -> Iterator[Runner]:
        return itertools.chain.from_iterable(self._runners.values())

    def get(self, key: Hashable, inputs: Any, capture: Callable[[], Capture]) -> Runner:
        """The graph that serves a call. If there is none, it compiles what `capture` gives."""
        return self.find(key, inputs) or self.add(key, capture())

    def find(self, key: Hashable, inputs: Any) -> Runner | None:
        """It tries them from the one that was last used."""
        runners = self._runners.get(key, [])
        for runner in runners:
            if (runner.serves is None or runner.serves(inputs)) and not runner.is_stale():
                self.latest, runner.last_used = runner, next(self._clock)
                if runner is not runners[0]:
                    self._reorder(key)
                return runner
        return None

    def _reorder(self, key: Hashable) -> None:
        with self._lock:
            ordered = sorted(self._runners.get(key, ()), key=lambda x: -x.last_used)
            self._runners = {**self._runners, key: ordered}

    def discard(self, is_unwanted: Callable[[Runner], object]) -> None:
        with self._lock:
            groups = self._runners.items()
            self._runners = {k: [x for x in some if not is_unwanted(x)] for k, some in groups}
            self.latest = self.latest if self.latest in list(self) else None

    def add(self, key: Hashable, capture: Capture) -> Runner:
        with self._lock:
            self.latest = new = self._add(key, Runner(capture))
        new.last_used = next(self._clock)
        return new

    def _add(self, key: Hashable, new: Runner) -> Runner:
        kept = [(k, x) for k, some in self._runners.items() for x in some if not x.is_stale()]
        kept.sort(key=lambda entry: -entry[1].last_used)
        runners: dict[Hashable, list[Runner]] = {}
        for k, runner in [(key, new), *kept][: self._capacity]:
            runners.setdefault(k, []).append(runner)
        self._runners = runners
        if self._show:
            print(new)
        return new
