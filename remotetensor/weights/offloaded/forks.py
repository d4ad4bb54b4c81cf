"""Tells which forked children may still read what their parent had when it forked them.

Each child holds the writing end of a pipe, as do its own children, so the parent reads an end of
file once they have all exited or called exec.
"""

import os
import threading
import weakref
from collections.abc import Callable

lock = threading.RLock()
"""No fork happens while another thread holds it."""

count = 0
"""Of the forks so far, which is the number of the next."""

is_child = False

owned: weakref.WeakSet[object] = weakref.WeakSet()
"""What this process made and its children inherit. They are followed only if there is any."""

preparations: list[Callable[[], None]] = []
"""Called before each fork. The lock is held from then until it is over."""


class _Lifeline:
    def __init__(self) -> None:
        self._reading, self.writing = os.pipe()
        os.set_blocking(self._reading, False)
        weakref.finalize(self, os.close, self._reading).atexit = False

    def is_held(self) -> bool:
        try:
            return bool(os.read(self._reading, 1))
        except BlockingIOError:
            return True


_children: dict[int, _Lifeline | None] = {}


def living_children() -> list[int]:
    """The numbers of their forks."""
    return [number for number, line in _children.copy().items() if not line or line.is_held()]


def _before() -> None:
    global count
    for number in _children.keys() - living_children():
        del _children[number]
    count += 1
    if owned:
        try:
            _children[count - 1] = _Lifeline()
        except OSError:  # Out of descriptors: this child counts as living for ever.
            _children[count - 1] = None
    for prepare in preparations:
        prepare()


def _after_in_parent() -> None:
    if line := _children.get(count - 1):
        os.close(line.writing)


def _after_in_child() -> None:
    global is_child
    is_child = True
    _children.clear()
    owned.clear()


os.register_at_fork(
    before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
)
# Registered later, these run around those. They are C, so no KeyboardInterrupt can skip them.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
