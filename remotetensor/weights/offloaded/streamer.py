"""Brings a model's offloaded weights to its device, one ahead of their use."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from remotetensor import profiler
from remotetensor._torch.modes import inference_mode
from remotetensor.backend import Device
from remotetensor.core import storage
from remotetensor.core.interrupts import uninterrupted
from remotetensor.weights.offloaded.sources import InFile, InMemory, Source
from remotetensor.weights.offloaded.spill import Spill, Spilled


@dataclasses.dataclass(eq=False)
class Stored:
    """One weight's bytes, which all of its views share."""

    source: Source
    size: int
    parts: dict[tuple[int, int], "Stored"] = dataclasses.field(default_factory=dict)
    successors: "weakref.WeakKeyDictionary[Stored, weakref.ref[Stored]]" = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    """What is used next, by what was used before: that tells a backward pass from a forward one."""
    addressed: Tensor | None = None
    """An alias that is kept since its address has been given out."""

    def read(self) -> Tensor:
        """A copy on the host."""
        data = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        self.source.read_into(data)
        return data

    def part(self, start: int, size: int) -> "Stored":
        """The same object each time, so that its place in the order of use can be learned."""
        if size == self.size:
            return self
        return self.parts.setdefault((start, size), Stored(self.source.part(start, size), size))


class Streamer:
    def __init__(self, device: Device, max_memory: int | None, folder: Path | None) -> None:
        self.device, self.max_memory, self.folder = device, max_memory, folder
        self.uses_disk = device.is_host or folder is not None
        self.window = 0
        """The bytes that streamed weights may take on the device together."""
        self.names: frozenset[str] = frozenset()
        """Those of all the model's weights when it was planned."""
        self.lock = threading.RLock()
        """Held while a weight is in use, so that threads take turns in the window."""
        self._spill = Spill(folder)
        self._first: weakref.ref[Stored] | None = None
        self._last: tuple[weakref.ref[Stored], weakref.ref[Stored]] | None = None
        """The two that were used last."""
        self._prefetched: tuple[Stored, Callable[[], Tensor]] | None = None
        _streamers.add(self)

    def keep(self, data: Tensor) -> Source:
        """Puts bytes, which it may hold on to, where this model's offloaded weights wait."""
        if not self.uses_disk:
            return InMemory(self.device.pin(data))
        return InFile(Spilled(self._spill, data), 0, len(data))

    def alias(self, stored: Stored) -> Tensor | None:
        """As its source's. A checkpoint in another dtype gives a snapshot too, through our file."""
        if (data := stored.source.alias()) is not None or not self.uses_disk:
            return data
        return self.keep(stored.read()).alias()

    def overwrite(self, stored: Stored, data: Tensor) -> None:
        if stored.source.is_checkpoint:  # It is never written to.
            stored.source, stored.parts = self.keep(data), {}
        else:
            uninterrupted(lambda: cast(InMemory | InFile, stored.source).overwrite(data))

    def share(self, stored: Stored) -> None:
        """Lets the processes that are forked from now on see each other's writes to a weight."""
        with self.lock, inference_mode(False):
            self.drop_prefetched()
            if stored.source.is_checkpoint:
                self.overwrite(stored, stored.read())
            cast(InMemory | InFile, stored.source).share()

    def fetch(self, stored: Stored) -> Tensor:
        """The bytes on the device. Hold the lock until they are dropped."""
        if self._prefetched and self._prefetched[0] is stored:
            arrive, self._prefetched = self._prefetched[1], None
        else:
            self.drop_prefetched()
            arrive = self._send(stored)
        data = arrive()
        if upcoming := self._learn_and_predict(stored):
            self._prefetch(upcoming, self.window - stored.size)
        return data

    def _send(self, stored: Stored) -> Callable[[], Tensor]:
        """Starts a transfer. The result waits for it, and gives the bytes on the device."""

        def read(memory: torch.UntypedStorage) -> None:
            with profiler.timed("stream", "a read of offloaded weights"):
                stored.source.read_into(storage.bytes_of(memory, 0, stored.size))

        wait = self.device.prefetch(stored.size, read)

        def arrive() -> Tensor:
            memory = wait()
            profiler.charge("stream")
            return storage.bytes_of(memory, 0, stored.size)

        return arrive

    def drop_prefetched(self) -> None:
        if self._prefetched:
            arrive, self._prefetched = self._prefetched[1], None
            arrive()  # Its memory must not be reused while the copy is in flight.

    def _learn_and_predict(self, stored: Stored) -> Stored | None:
        if self._first is None or self._first() is None:
            self._first = weakref.ref(stored)
        earlier, last = (used() for used in self._last) if self._last else (None, None)
        if last is None or stored is self._first():
            # Nothing is fetched across the end of a pass, since that is when weights get written.
            last = stored
        elif earlier is not None:
            last.successors[earlier] = weakref.ref(stored)
        self._last = weakref.ref(last), weakref.ref(stored)
        successor = stored.successors.get(last)
        return successor() if successor else None

    def _prefetch(self, stored: Stored, room: int) -> None:
        if not self.device.is_host and stored.size <= room:
            self._prefetched = (stored, self._send(stored))
        stored.source.read_ahead()


_streamers: weakref.WeakSet[Streamer] = weakref.WeakSet()


def _renew_locks() -> None:
    """The threads that held them do not exist in a forked child."""
    for streamer in _streamers:
        streamer.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
