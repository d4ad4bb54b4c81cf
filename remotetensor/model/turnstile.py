"""Lets any number of threads into a model, or one alone."""

import contextlib
import threading
import time
from collections.abc import Iterator

_LONGEST_WAIT = 2.0


class Turnstile:
    """Passing it takes no lock, unless some thread is alone inside."""

    def __init__(self) -> None:
        self._inside: list[int] = []
        self._lock = threading.RLock()
        self._alone = 0
        self.was_crowded = False
        """Whether two threads have ever been inside at once."""

    def __enter__(self) -> None:
        me, inside = threading.get_ident(), self._inside
        inside.append(me)
        if len(inside) > 1 and inside.count(me) < len(inside):
            self.was_crowded = True
        if self._alone and inside.count(me) == 1:
            inside.remove(me)
            with self._lock:
                inside.append(me)

    def __exit__(self, *_: object) -> None:
        self._inside.remove(threading.get_ident())

    @contextlib.contextmanager
    def alone(self, patient: bool) -> Iterator[bool]:
        """For a thread that is inside. Gives False if the others have not left."""
        if not self._lock.acquire(blocking=False):
            yield False
            return
        try:
            self._alone += 1
            me, deadline = threading.get_ident(), time.monotonic() + patient * _LONGEST_WAIT
            while set(self._inside) != {me} and time.monotonic() < deadline:
                time.sleep(0.001)
            yield set(self._inside) == {me}
        finally:
            self._alone -= 1
            self._lock.release()
