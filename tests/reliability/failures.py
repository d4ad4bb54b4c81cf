"""Makes allocations fail, and counts those that did."""

import threading
from collections import Counter

from reliability.workloads import DEVICES
from remotetensor.backend import native

SOURCES = (*DEVICES, "scratch")


def fail_nth(source, nth):
    """Zero is none. Returns how many allocations the previous request still had to go."""
    return native.fail_scratch(nth) if source == "scratch" else native.fail_allocation(source, nth)


class Injector:
    """A failure strikes whichever thread allocates next."""

    def __init__(self):
        self.injected = Counter()
        self._armed = set()
        self._lock = threading.Lock()

    def arm(self, source, nth):
        with self._lock:
            if fail_nth(source, nth) == 0 and source in self._armed:
                self.injected[source] += 1
            self._armed = self._armed | {source} if nth else self._armed - {source}

    def disarm(self):
        for source in SOURCES:
            self.arm(source, 0)
