"""Tells the traced code's changes from those that others make meanwhile, which must stay.

The others are threads, signal handlers, imports and the functions that fill a cache. Most of a
trace is the tracer's own work, and whatever changes while the traced code waits for that is theirs.
"""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from remotetensor._torch.tracing import without_modes
from remotetensor.backend import native
from remotetensor.graph.state import aspects
from remotetensor.graph.state.aspects import Change, Fact
from remotetensor.graph.state.guards import constant_guard
from remotetensor.graph.state.snapshot import Snapshot

_BATCH = 256
_LONG_SWITCH_SECONDS = 1.0
# Long enough for a busy machine to give a woken thread a core.
_SCHEDULING_SECONDS = 0.025


class _Batch:
    """Facts, with what each held when it was last looked at."""

    def __init__(self) -> None:
        self.facts: list[Fact] = []
        self._values: list[tuple[Any, ...]] = []

    def extend(self, facts: list[Fact]) -> None:
        self.facts += facts
        self._expect([*self._values, *(fact.values for fact in facts)])

    def _expect(self, values: list[tuple[Any, ...]]) -> None:
        self._values, self._borrowed = values, list(map(constant_guard, self.facts, values))
        self.hold = native.ConstantGuards(self._borrowed).hold

    def update(self) -> list[tuple[Fact, Any, Any]]:
        before = self._values
        self._expect([fact.now() for fact in self.facts])
        readings = zip(self.facts, before, self._values, strict=True)
        return [x for x in readings if not aspects.same_values(*x[1:])]


class Outsiders:
    def __init__(self, snapshot: Snapshot, is_symbolic: Callable[[Any], bool]) -> None:
        self._snapshot, self._is_symbolic = snapshot, is_symbolic
        handlers = (getattr(x, "func", x) for x in map(signal.getsignal, signal.valid_signals()))
        self.handlers = {getattr(x, "__code__", None) for x in handlers} - {None}
        self._may_interrupt = bool(self.handlers) or len(sys._current_frames()) > 1
        self._batches: list[_Batch] = []
        self._count, self._has_begun = 0, False
        self._theirs: dict[Fact, set[Any]] = {}
        """With the keys, for a dictionary."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A time in which the traced code does nothing."""
        earlier = self._poll()
        if not self._has_begun and self._may_interrupt:  # The first precedes the traced code.
            self._take_as_theirs(earlier)
        self._has_begun = True
        try:
            yield
        finally:
            self._take_as_theirs(self._poll())

    @contextlib.contextmanager
    def taking_turns(self) -> Iterator[None]:
        """Other threads then run only when the GIL is given up, as torch's calls do in a turn."""
        usual = sys.getswitchinterval()
        try:
            if len(sys._current_frames()) > 1:
                sys.setswitchinterval(_LONG_SWITCH_SECONDS)
                # A thread that is waiting already would still interrupt, so it goes first.
                time.sleep(_SCHEDULING_SECONDS)
            yield
        finally:
            sys.setswitchinterval(usual)

    def possible_turn(self) -> contextlib.AbstractContextManager[None]:
        """One in which only other threads and signal handlers could change anything."""
        return self.turn() if self._may_interrupt else contextlib.nullcontext()

    def _take_as_theirs(self, changes: list[tuple[Fact, Any, Any]]) -> None:
        for fact, before, now in changes:
            keys = self._theirs.setdefault(fact, set())
            is_table = fact.aspect.reading is aspects.Reading.ITEMS
            keys.update(aspects.changed_keys(before, now) if is_table else ())
            # The code may have read what was there before. A class's attribute it would have named.
            is_class = is_table and fact.aspect is not aspects.ITEMS
            self._snapshot.is_outdated |= not (is_class and keys.isdisjoint(self._snapshot.names))

    def _poll(self) -> list[tuple[Fact, Any, Any]]:
        facts, batches = self._snapshot.facts, self._batches
        new = [x for x in facts[self._count :] if x.aspect.can_change]
        self._count = len(facts)
        while new:
            if not batches or len(batches[-1].facts) == _BATCH:
                batches.append(_Batch())
            room = _BATCH - len(batches[-1].facts)
            batches[-1].extend(new[:room])
            del new[:room]
        with without_modes():  # The tracer's would take a tensor's guard for one more read of it.
            return [x for batch in self._batches if not batch.hold() for x in batch.update()]

    def without_theirs(self, changes: list[Change]) -> list[Change]:
        """Their changes are taken to have been there from the start."""
        for fact, now in changes:
            if fact not in self._theirs:
                continue
            if fact.aspect.reading is aspects.Reading.ITEMS:
                table, latest = aspects.as_dict(fact.values), aspects.as_dict(now)
                for key in self._theirs[fact] - latest.keys():
                    table.pop(key, None)
                theirs = (x for x in latest.items() if x[0] in self._theirs[fact])
                table.update(x for x in theirs if not self._is_symbolic(x[1]))
                fact.values = tuple(x for item in table.items() for x in item)
            else:
                old = set(map(id, fact.values))
                fact.values = tuple(x for x in now if id(x) in old or not self._is_symbolic(x))
        return [(fact, now) for fact, now in changes if not aspects.same_values(fact.values, now)]
