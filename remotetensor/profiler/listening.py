"""`profile` and `strict`, which listen to the calling thread, and the ways to tell them things."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from remotetensor._torch.compiler import untraced
from remotetensor._torch.modes import fake_mode_active
from remotetensor.backend import Device, kinds, native
from remotetensor.profiler.report import Profile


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


@untraced
def _notify(name: str, reason: str | None) -> None:
    if reason and fake_mode_active():  # A compiler is working out shapes: nothing runs.
        return
    for listener in _open.listeners:
        listener(name, reason)
    if reason is None:
        charge(name)


def charge(name: str) -> None:
    """Puts the simulated time since the last charge down to an operation."""
    if _open.profiles:
        _charge(name)


def _charge(name: str) -> None:
    for used in filter(None, (kind.take_usage() for kind in kinds())):
        for opened in _open.profiles:
            opened.charge(name, used)


@contextlib.contextmanager
def _listening(listener: _Listener) -> Iterator[None]:
    global _listeners_anywhere
    with _lock:
        _listeners_anywhere += 1
        native.set_observer(_notify)
    listeners = _open.listeners
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
        with _lock:
            _listeners_anywhere -= 1
            if not _listeners_anywhere:
                native.set_observer(None)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Counts the calls that run natively and that fall back, and what they cost on an NPU."""
    result = Profile()
    _charge("other")
    profiles = _open.profiles
    profiles.append(result)
    try:
        with _listening(result.count_call):
            yield result
    finally:
        charge("other")
        profiles[:] = [opened for opened in profiles if opened is not result]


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
    try:
        yield
    finally:
        _open.listeners = listeners


def is_listening() -> bool:
    return bool(_open.listeners)


def is_open() -> bool:
    return bool(_open.profiles)


def record_native(name: str) -> None:
    """Counts a call that Python code carried out in place of a kernel."""
    _notify(name, None)


def record_transfer(source: Device, target: Device, size: int, name: str = "transfer") -> None:
    """Counts `size` bytes copied between two devices, or within one."""
    if size:
        native.record_transfer(source.name, target.name, size)
    charge(name)


def record_fallback(name: str, reason: str) -> None:
    """Counts a call that Python code is about to hand to torch."""
    _notify(name, reason)
