"""Shows, or forbids, the calls that fall back to torch. Both apply to the calling thread."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from remotetensor.backend import native
from remotetensor.torch_internals import untraced

# Told an operation's name and why it falls back, or None if it ran natively.
_Listener = Callable[[str, str | None], None]

_listeners: dict[int, list[_Listener]] = {}
_lock = threading.Lock()


class FallbackError(RuntimeError):
    """Inside `strict()`, an operation was about to run in torch."""


class Profile:
    """What ran inside `profile()`. Views and metadata are not counted."""

    def __init__(self) -> None:
        self.native: dict[str, int] = Counter()
        """Calls that our kernels ran, by operation."""
        self.fallback: dict[str, int] = Counter()
        """Calls that torch ran, by operation."""
        self.reasons: dict[str, dict[str, int]] = defaultdict(Counter)
        """For each operation in `fallback`, its calls by reason."""

    def _record(self, name: str, reason: str | None) -> None:
        if reason is None:
            self.native[name] += 1
        else:
            self.fallback[name] += 1
            self.reasons[name][reason] += 1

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
        total = f"{sum(self.native.values())} native, {sum(self.fallback.values())} in torch"
        return "\n".join([*lines, total])


@untraced
def _notify(name: str, reason: str | None) -> None:
    for listener in _listeners.get(threading.get_ident(), ()):
        listener(name, reason)


@contextlib.contextmanager
def _listening(listener: _Listener) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        _listeners.setdefault(thread, []).append(listener)
        native.set_observer(_notify)
    try:
        yield
    finally:
        with _lock:
            _listeners[thread].remove(listener)
            if not _listeners[thread]:
                del _listeners[thread]
            if not _listeners:
                native.set_observer(None)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Counts the calls on RemoteTensors that run natively and that fall back, with the reasons."""
    result = Profile()
    with _listening(result._record):
        yield result


def _refuse_fallback(name: str, reason: str | None) -> None:
    if reason is not None:
        raise FallbackError(f"{name} would fall back to torch: {reason}")


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Makes every fallback raise FallbackError, which names the operation and the reason."""
    with _listening(_refuse_fallback):
        yield


def record_native(name: str) -> None:
    """Counts a call that Python code carried out in place of a kernel."""
    _notify(name, None)
