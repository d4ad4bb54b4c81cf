"""Measures the calling thread's operations, and gives them to its open profiles."""

import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from time import monotonic_ns

from remotetensor._torch.compiler import hide_from_dynamo
from remotetensor.backend import wait_for_queues
from remotetensor.profiler.module_stack import NOWHERE, Origin, frames, line_of, running_modules
from remotetensor.profiler.report import Profile
from remotetensor.profiler.source_lines import format_lines, telling_lines
from remotetensor.profiler.usage import NATIVE, Site


class _Thread(threading.local):
    def __init__(self) -> None:
        self.profiles: list[Profile] = []
        self.origin = NOWHERE
        self.accounted = 0
        """The nanoseconds so far that were some operation's, or the profiler's own."""


thread = _Thread()


class Timer:
    """Times a call, less the timed calls inside it. If it is never named, it records nothing."""

    __slots__ = ("_accounted", "_start", "fell_back", "operation", "ran_in")

    def __init__(self, operation: str = "", ran_in: str = "") -> None:
        self.operation, self.ran_in, self.fell_back = operation, ran_in, False
        wait_for_queues()  # What a GPU has yet to do is not this call's.
        self._accounted, self._start = thread.accounted, monotonic_ns()

    def __enter__(self) -> "Timer":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def name(self, operation: str, reason: str | None) -> None:
        self.operation, self.fell_back = operation, reason is not None
        self.ran_in = NATIVE if reason is None else f"torch: {reason}"

    def lap(self, now: int) -> int:
        """The nanoseconds since it started that are not accounted for."""
        return now - self._start - (thread.accounted - self._accounted)

    def stop(self) -> None:
        end = monotonic_ns()
        if not self.operation:
            return
        if wait_for_queues():
            end = monotonic_ns()
        own, origin, stack = self.lap(end), thread.origin, frames()
        lines = itertools.chain(origin.lines, map(line_of, stack)) if self.fell_back else ()
        site = Site(self.operation, self.ran_in, format_lines(telling_lines(lines)))
        running = running_modules(stack)
        for profile in thread.profiles:
            profile.measure(site, running, origin, self._start, end, own)
        thread.accounted += own + monotonic_ns() - end


def start_timer() -> Timer | None:
    return Timer() if thread.profiles else None


hide_from_dynamo(start_timer)
hide_from_dynamo(Timer.stop)

_UNTIMED = contextlib.nullcontext()


def timed(operation: str = "", ran_in: str = "") -> contextlib.AbstractContextManager[Timer | None]:
    """Times work that Python code does. `record_native` may name it later."""
    return Timer(operation, ran_in) if thread.profiles else _UNTIMED


def measure_steps(steps: Iterable[tuple[str, Origin, int, int]]) -> None:
    """Takes those of a graph's steps that kernels have run, each with its start and its end."""
    running = running_modules(frames())
    for operation, origin, start, end in steps:
        thread.accounted += end - start
        for profile in thread.profiles:
            profile.measure(Site(operation, NATIVE, ""), running, origin, start, end, end - start)


@contextlib.contextmanager
def _coming_from(origin: Origin) -> Iterator[None]:
    before, thread.origin = thread.origin, origin
    try:
        yield
    finally:
        thread.origin = before


def coming_from(origin: Origin) -> contextlib.AbstractContextManager[None]:
    """The calls inside it are a graph's step, and belong where that was recorded."""
    return _coming_from(origin) if thread.profiles else _UNTIMED
