"""The traced graphs of one function: finds the one that serves a call, or traces another."""

import contextlib
import functools
import gc
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from remotetensor import profiler
from remotetensor.backend import Device, device_for
from remotetensor.graph.frontends.freezer import Freezer
from remotetensor.graph.frontends.history import History
from remotetensor.graph.frontends.trace_recorder import Unrolls
from remotetensor.graph.frontends.traced_graph import Call, TracedGraph
from remotetensor.graph.frontends.tracer import Trace, trace_call
from remotetensor.graph.ir.dag import GraphError
from remotetensor.graph.runtime import guards
from remotetensor.graph.runtime.cache import GraphCache
from remotetensor.graph.runtime.runner import Capture, Runner
from remotetensor.graph.state import aspects
from remotetensor.graph.state.aspects import Fact
from remotetensor.graph.state.code_names import is_framework
from remotetensor.graph.state.integers import Place
from remotetensor.graph.state.snapshot import Snapshot
from remotetensor.graph.state.variables import find_variables

CAPACITY = 32

# So many replays of a graph make up for one more trace, several times over.
_REPAYING = 256

_MAX_PASSES = 8

# Once graphs keep missing, tracing takes at most one part in this many of the time.
_REST = 100

_SELDOM = 10_000

EAGER: Any = object()
"""What `replay` gives if the function must be called after all."""


class Pace:
    """When tracing may go on, for functions whose graphs keep missing."""

    resumes = 0.0

    def rest_after(self, start: float) -> None:
        end = time.monotonic()
        self.resumes = max(self.resumes, end + _REST * (end - start))


@contextlib.contextmanager
def _only_young_collections() -> Iterator[None]:
    """A trace's many objects would grow old, and have the collector walk the whole heap twice."""
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, _SELDOM, old)
        yield
    finally:
        if middle != _SELDOM and gc.get_threshold() == (young, _SELDOM, old):
            gc.set_threshold(young, middle, old)


class TraceCache:
    def __init__(
        self,
        function: Callable[..., Any],
        freezer: Freezer,
        patience: int,
        pace: Pace,
        device: Device | None = None,
    ) -> None:
        """After `patience` traces in a row that serve no second call, calls run eagerly."""
        self._function, self._freezer, self._device = function, freezer, device
        self._patience, self._pace = patience, pace
        self.runners = GraphCache(CAPACITY)
        self.traces = self._unpaid = 0
        self._unproven = 0.0
        self._history = History()
        self._varying: dict[Hashable, Place] = {}
        freezer.users.add(self)

    def clear(self) -> None:
        self.runners.discard(lambda _: True)

    def weights(self) -> list[Tensor]:
        return [weight for runner in self.runners for weight in runner.source.weights]

    def find(self, call: Call) -> Runner | None:
        return self.runners.find(None, call)

    def replay(self, runner: Runner, call: Call) -> Any:
        graph = runner.source
        graph.calls += 1
        if graph.calls == 2:
            self._unproven = 0
        elif not graph.calls % _REPAYING:
            self._unproven, self._unpaid = max(self._unproven - 1, 0), max(self._unpaid - 1, 0)
        try:
            outputs = runner(call.inputs)
        except (profiler.FallbackError, torch.OutOfMemoryError, GraphError):
            raise
        except Exception as error:
            # A frame of the user's own is a signal's handler, or an implementation.
            scopes = (frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__))
            if graph.writes_tensors or not all(is_framework(x.get("__name__")) for x in scopes):
                raise
            return EAGER  # The code may catch the error, or change some state before it.
        return outputs if outputs is EAGER else graph.replay(outputs, call.variables)

    @property
    def keeps_missing(self) -> bool:
        return self._unproven >= self._patience or self._unpaid >= CAPACITY

    def may_trace(self) -> bool:
        return not self.keeps_missing or time.monotonic() >= self._pace.resumes

    def count_failure(self) -> None:
        self._unproven += 1

    def note(self, call: Call) -> tuple[Hashable, bool]:
        """Gives all of its arguments but sizes and values, and whether an earlier call had that."""
        return self._history.note(find_variables([call.arguments]), call.arguments[0])

    def trace(
        self, call: Call, accept: Callable[[Trace], object] = bool, sizes_will_vary: bool = False
    ) -> Runner:
        """`accept` may raise GraphError. The graph serves this call, unless the state has moved."""
        with self._paced(), _only_young_collections():
            self._learn_from_misses()
            self._freezer.catch_up()
            trace = self._settled_trace(call, sizes_will_vary)
            accept(trace)
            self._drop_superseded(trace.snapshot)
            runner = self.runners.add(None, self._capture(trace))
            self._freezer.retain(trace.snapshot)
        self.traces += 1
        self._unpaid += 1
        # Several calls may precede a loop's steady steps: a prompt in pieces, a window's edge.
        self._unproven += 0.5 if sizes_will_vary else 1
        return runner

    @contextlib.contextmanager
    def _paced(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._pace.rest_after(start)

    def _settled_trace(self, call: Call, sizes_will_vary: bool) -> Trace:
        """One pass may show that another is needed."""
        freezer, refused = self._freezer, dict[str, Any]()
        for _ in range(_MAX_PASSES):
            snapshot = Snapshot(self._function, call.arguments, self._varying_values())
            varied = self._history.variation(snapshot, sizes_will_vary)._replace(**refused)
            copies_weights = freezer.is_on and not freezer.follows_writes
            try:
                trace = trace_call(self._function, snapshot, varied, freezer.is_on, copies_weights)
            except Unrolls:
                raise
            except Exception:
                if not snapshot.is_outdated:
                    if varied.is_static:
                        raise
                    refused["integers" if varied.integers else "sizes"] = []
                continue
            is_unsettled = self._history.learn_counters(trace.changes, snapshot)
            is_unsettled |= snapshot.is_outdated
            if unreached := snapshot.unreached():
                self._forget_varying(unreached)
            elif not (self._learn_varying(trace.changes, snapshot) or is_unsettled):
                return trace
        raise GraphError("it does something else each time that it runs, such as filling a cache")

    def _varying_values(self) -> list[Any]:
        readings = ((aspect.read(x), at) for x, aspect, at in self._varying.values())
        found = [values[at] for values, at in readings if at < len(values)]
        return [x for x in found if not isinstance(x, torch.nn.Parameter)]

    def _forget_varying(self, unreached: set[int]) -> None:
        for key, (subject, aspect, at) in list(self._varying.items()):
            if not unreached.isdisjoint(map(id, aspect.read(subject)[at : at + 1])):
                del self._varying[key]

    def _learn_varying(self, changes: list[tuple[Fact, Any]], variables: Any = None) -> bool:
        """State that gets replaced is, like an argument, another object in each call."""
        count = len(self._varying)
        known = variables.variables if variables else ()
        for fact, now in changes:
            if id(fact.subject) in known or fact.aspect is aspects.ATTRIBUTES:
                continue
            places = set(enumerate(map(id, now)))
            for at, old in enumerate(fact.values):
                if (at, id(old)) not in places and id(old) not in known and find_variables([old]):
                    place = Place(fact.subject, fact.aspect, at)
                    self._varying[place.key] = place
        return len(self._varying) > count

    def _learn_from_misses(self) -> None:
        """For the tensors that the caller assigns between calls, unless it has loaded a model."""
        latest = self.runners.latest
        facts = latest.source.state.facts if latest and not latest.source.state.hold() else ()
        changes = [
            (x, now) for x in facts if x.has_changed() and len(now := x.now()) == len(x.values)
        ]
        if not any(isinstance(old, torch.nn.Parameter) for x, _ in changes for old in x.values):
            self._learn_varying(changes)

    def _drop_superseded(self, snapshot: Snapshot) -> None:
        """A graph keeps its weights alive, also those that the model no longer has."""

        def lost(runner: Runner) -> list[Tensor]:
            graph = runner.source
            return [] if graph.state.hold() else [x for x in graph.weights if x not in snapshot]

        gone = [weight for runner in self.runners for weight in lost(runner)]
        if self._freezer.is_on and any(isinstance(x, torch.nn.Parameter) for x in gone):
            self._freezer.thaw()  # Or old copies would meet the new parameter.
        elif gone:
            self.runners.discard(lost)

    def _capture(self, trace: Trace) -> Capture:
        recorder, freezer = trace.recorder, self._freezer
        constants = [node.value for node in recorder.dag.constants]
        freezer.admit(x for x in constants if x in trace.snapshot)
        recorded_on = device_for([*trace.snapshot.inputs, *constants])
        frozen = freezer.on(self._device or recorded_on)
        graph = TracedGraph(trace, freezer, frozen, not recorded_on.is_discrete)
        capture = Capture(recorder.dag, trace.outputs, frozen, freezer.is_on, guards_layouts=False)
        capture.source, capture.serves, capture.may_append = graph, graph.serves, True
        capture.temporaries = functools.partial(filter, trace.snapshot.is_temporary)
        capture.is_recorded_on_host = not recorded_on.is_discrete
        capture.is_interpreted = not freezer.follows_writes
        if recorder.redispatched:
            capture.state_guards.append(guards.same_implementations(recorder.redispatched))
        if not freezer.is_on or freezer.follows_writes or recorder.saw_a_mode:
            capture.fallback = lambda *_: EAGER  # It may define gradients of its own.
        return capture
