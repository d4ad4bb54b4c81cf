"""`profile` and `strict`, which listen to the calling thread, and the ways to tell them things."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from time import monotonic_ns

from remotetensor._torch.compiler import hide_from_dynamo
from remotetensor._torch.modes import fake_mode_active
from remotetensor.backend import Device, kinds, native, wait_for_queues
from remotetensor.profiler import timing
from remotetensor.profiler.module_stack import Origin, frames, running_modules
from remotetensor.profiler.report import Profile
from remotetensor.profiler.timing import Timer


class FallbackError(RuntimeError):
    """Inside `strict()`, an operation was about to run in torch."""


# Told an operation's name and why it falls back, or None if it ran natively.
_Listener = Callable[[str, str | None], None]


class _Open(threading.local):
    def __init__(self) -> None:
        self.listeners: list[_Listener] = []
        self.profiles: list[Profile] = []


_open = _Open()
_listeners_anywhere = 0
_lock = threading.Lock()


def _notify(name: str, reason: str | None, timer: Timer | None) -> None:
    start = monotonic_ns()
    if reason and fake_mode_active():  # A compiler is working out shapes: nothing runs.
        return
    for listener in _open.listeners:
        listener(name, reason)
    if reason is None:
        charge(name)
    if timer:
        timer.name(name, reason)
        timing.thread.accounted += monotonic_ns() - start


hide_from_dynamo(_notify)


def charge(name: str) -> None:
    """Puts the simulated time since the last charge down to an operation."""
    if _open.profiles:
        _charge(name)


def _charge(name: str) -> None:
    for used in filter(None, (kind.take_usage() for kind in kinds())):
        running = running_modules(frames())
        for opened in _open.profiles:
            opened.charge(name, running, timing.thread.origin, used)


@contextlib.contextmanager
def _listening(listener: _Listener) -> Iterator[None]:
    global _listeners_anywhere
    with _lock:
        _listeners_anywhere += 1
        native.set_observer(_notify, timing.start_timer)
    listeners = _open.listeners
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
        with _lock:
            _listeners_anywhere -= 1
            if not _listeners_anywhere:
                native.remove_observer()


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Counts and times the calls that run natively and that fall back, by operation and module."""
    result = Profile()
    _charge("other")
    whole, lists = Timer(), (_open.profiles, timing.thread.profiles)
    for profiles in lists:
        profiles.append(result)
    try:
        with _listening(result.count_call):
            yield result
    finally:
        charge("other")
        for profiles in lists:
            profiles[:] = [opened for opened in profiles if opened is not result]
        wait_for_queues()
        result.other_seconds = max(whole.lap(monotonic_ns()), 0) / 1e9


def _refuse_fallback(name: str, reason: str | None) -> None:
    if reason is not None:
        raise FallbackError(f"{name} would fall back to torch: {reason}")


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Makes every fallback raise FallbackError, which names the operation and the reason."""
    with _listening(_refuse_fallback):
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides calls that are no part of the user's computation, such as a compiler's."""
    listeners, _open.listeners = _open.listeners, []
    timed, timing.thread.profiles = timing.thread.profiles, []
    try:
        yield
    finally:
        _open.listeners, timing.thread.profiles = listeners, timed


def is_listening() -> bool:
    return bool(_open.listeners)


def is_open() -> bool:
    return bool(_open.profiles)


def record_native(name: str, timer: Timer | None) -> None:
    """Counts a call that Python code carried out in place of a kernel."""
    _notify(name, None, timer)


def record_steps(steps: Sequence[tuple[str, Origin, int, int]]) -> None:
    """Counts those of a graph's steps that kernels have run, each with its start and its end."""
    start = monotonic_ns()
    for name, *_ in steps:
        for listener in _open.listeners:
            listener(name, None)
    timing.measure_steps(steps)
    timing.thread.accounted += monotonic_ns() - start


def record_transfer(source: Device, target: Device, size: int, name: str = "transfer") -> None:
    """Counts `size` bytes copied between two devices, or within one."""
    if size:
        native.record_transfer(source.name, target.name, size)
    charge(name)


@contextlib.contextmanager
def falling_back(name: str, reason: str) -> Iterator[None]:
    """Counts and times a call that Python code hands to torch."""
    with timing.timed() as timer:
        _notify(name, reason, timer)
        yield
