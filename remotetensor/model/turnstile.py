"""Lets any number of threads into a model, or one alone."""

import threading
import time
from collections.abc import Callable
from typing import Any

LONGEST_WAIT = 2.0


class Crowded(Exception):
    """The other threads have not left in time."""


class Turnstile:
    """Passing it takes no lock, unless some thread is alone inside.

    It has no context managers, which are slow, and whose `__exit__` Ctrl-C can skip.
    """

    def __init__(self) -> None:
        self.inside: list[int] = []
        """A thread adds its id, calls `admit` unless it is `only_user`, and removes it at last."""
        self.only_user: int | None = None
        self.was_shared = False
        self._lock, self._first_use = threading.Lock(), threading.Lock()
        self._holder: int | None = None

    def admit(self, me: int) -> None:
        if not self.was_shared:
            with self._first_use:
                self.was_shared |= self.only_user is not None
                self.only_user = None if self.was_shared else me
        if self._holder not in (None, me) and self.inside.count(me) == 1:
            try:
                self.inside.remove(me)
                with self._lock:
                    self.inside.append(me)
            finally:
                if me not in self.inside:
                    self.inside.append(me)

    def run_alone(self, action: Callable[[], Any], patient: bool, otherwise: Any) -> Any:
        """For a thread that is inside. Gives `otherwise` if it cannot be alone without waiting.

        If `patient`, it waits for the others to leave, unless one of them is waiting too.
        """
        me = threading.get_ident()
        if not self._lock.acquire(blocking=False):
            return otherwise
        try:
            self._holder = me
            deadline = time.monotonic() + LONGEST_WAIT
            while set(self.inside) != {me}:
                if not patient:
                    return otherwise
                if time.monotonic() >= deadline:
                    raise Crowded
                time.sleep(0.001)
            return action()
        finally:
            self._holder = None
            self._lock.release()
