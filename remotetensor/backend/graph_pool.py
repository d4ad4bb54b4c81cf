"""The graphs that a device has captured, and the memory that they share."""

import abc
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")

Table = dict[Hashable, Any]

MOST_GRAPHS = 64

# A thread that has not called a graph for so long is taken to have left the device.
_QUIET_SECONDS = 1.0


class GraphPool(abc.ABC):
    """Nothing lasts in its memory from one replay to the next, so it needs as much as the largest.

    They must therefore take turns: capture, replay and change a table only inside `take_turn`.
    """

    def __init__(self) -> None:
        self.size = 0
        """In bytes. `capture` adds to it."""
        self._tables: dict[int, Table] = {}
        self._abandoned: list[int] = []
        self._lock = threading.Lock()
        self._process: int | None = None
        """The one that first used it. Naming a device starts no driver, and may precede a fork."""
        self._holder: int | None = None
        self._callers = weakref.WeakKeyDictionary[threading.Thread, float]()

    # What a device implements

    @abc.abstractmethod
    def limit(self) -> int:
        """The size beyond which it is emptied."""

    @staticmethod
    @abc.abstractmethod
    def is_capturing() -> bool:
        """Whether the calling thread's work is being recorded, by anyone, and not run."""

    @abc.abstractmethod
    def settings(self) -> Hashable:
        """All of torch's that bear on which kernels it launches."""

    @abc.abstractmethod
    def capture(self, run: Callable[[], _T]) -> tuple[Callable[[], object], _T]:
        """Records what `run` launches. Gives a function that launches it, and what `run` gave.

        If it raises, the device and the earlier graphs still work.
        """

    @abc.abstractmethod
    def in_order(self, work: Callable[[], _T]) -> _T:
        """What `work` launches runs after what the last did, whichever streams they use."""

    @abc.abstractmethod
    def wait(self) -> None:
        """For the last such work."""

    @abc.abstractmethod
    def release(self) -> None:
        """Gives the memory back. No graph is left."""

    # What graphs use

    def new_table(self, owner: object) -> Table:
        """For an owner's graphs. The pool may empty it at any time, and does when that dies."""
        table: Table = {}
        self._process = self._process or os.getpid()
        self._tables[id(table)] = table
        weakref.finalize(owner, self._abandon, id(table)).atexit = False
        return table

    def count(self) -> int:
        return sum(map(len, list(self._tables.values())))

    def admit_caller(self) -> bool:
        """False where a turn would never come: in a forked child, or inside the thread's own."""
        self._callers[threading.current_thread()] = time.monotonic()
        return self._is_usable()

    def has_other_callers(self) -> bool:
        """During a capture, their synchronizing or their random numbers would raise an error."""
        since, me = time.monotonic() - _QUIET_SECONDS, threading.current_thread()
        others = (thread for thread in threading.enumerate() if thread is not me)
        return any(self._callers.get(thread, since) > since for thread in others)

    def take_turn(self, work: Callable[..., _T], *args: Any) -> _T:
        with self._lock:
            try:
                self._holder = threading.get_ident()
                return self.in_order(lambda: work(*args))
            finally:
                self._holder = None

    def empty(self) -> None:
        """Drops every graph. Call it during a turn."""
        self.wait()
        for table in list(self._tables.values()):
            table.clear()
        self.release()
        self.size = 0

    def give_back(self) -> bool:
        """As `empty`, from anywhere. False if there was nothing to give, or it cannot be done."""
        if not (self.count() and self._is_usable()) or self.is_capturing():
            return False
        self.take_turn(self.empty)
        return True

    def drop_abandoned(self) -> None:
        """Call it during a turn."""
        while self._abandoned:
            if table := self._tables.pop(self._abandoned.pop()):
                self.wait()
                table.clear()
                if not self.count():
                    self.empty()

    def _is_usable(self) -> bool:
        return self._holder != threading.get_ident() and self._process == os.getpid()

    def _abandon(self, key: int) -> None:
        """The collector may call it at any moment, and destroying a graph would spoil a capture."""
        if not self._tables[key]:
            del self._tables[key]
            return
        self._abandoned.append(key)
        if self._is_usable() and not self.is_capturing() and self._lock.acquire(blocking=False):
            try:
                self._holder = threading.get_ident()
                self.drop_abandoned()
            finally:
                self._holder = None
                self._lock.release()
