"""Files that hold weights. They are read with pread, because a mapped file that shrinks would
crash the process."""

import bisect
import collections
import contextlib
import ctypes
import mmap
import os
import stat
import tempfile
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from remotetensor.backend import native
from remotetensor.weights.offloaded import forks
from remotetensor.weights.offloaded.folders import default_folder, unwritable


class Mapping:
    """A range of a file. Unlike Python's `mmap`, it costs no descriptor, and can be moved."""

    def __init__(self, descriptor: int, offset: int, size: int, shared: bool) -> None:
        self.size, self.address = size, 0
        self.buffers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        """Those of its tensors that are alive."""
        self.point_at(descriptor, offset, shared)
        weakref.finalize(self, native.unmap_file, self.address, size).atexit = False

    def point_at(self, descriptor: int, offset: int, shared: bool) -> None:
        """Its tensors follow. Writes to them reach the file only if it is `shared`."""
        result = native.map_file(descriptor, offset, self.size, shared, self.address)
        if result < 0:
            raise OSError(-result, f"cannot map offloaded weights: {os.strerror(-result)}")
        self.address = result

    def memory(self) -> memoryview:
        """Valid only while the mapping lives."""
        return memoryview((ctypes.c_char * self.size).from_address(self.address)).cast("B")

    def tensor(self, start: int, size: int, owner: object = None) -> Tensor:
        """Its storage keeps the mapping and `owner` alive."""
        buffer = (ctypes.c_char * size).from_address(self.address + start)
        vars(buffer)["kept"], self.buffers[id(buffer)] = (self, owner), buffer
        return torch.frombuffer(buffer, dtype=torch.uint8)


class WeightFile:
    """It stays open, so it does not matter what becomes of its name."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def read(self, offset: int, target: Tensor) -> None:
        """Fills a contiguous tensor that the host can address."""
        if failure := native.read_file(self.descriptor, offset, target):
            raise OSError(
                failure, f"cannot read offloaded weights: {os.strerror(failure)}", str(self.path)
            )

    def read_ahead(self, offset: int, size: int) -> None:
        """Has the system fetch a range from the disk while we compute."""
        os.posix_fadvise(self.descriptor, offset, size, os.POSIX_FADV_WILLNEED)


class CheckpointFile(WeightFile):
    """It is only ever read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # A pipe would block.
        opened = os.fstat(self.descriptor)
        if not stat.S_ISREG(opened.st_mode):
            raise ValueError(f"{path} is not a regular file, so no weights can stream from it")
        self.size, self._modified = opened.st_size, opened.st_mtime_ns
        self._mapping: weakref.ref[Mapping] | None = None
        self._mapped_offsets: set[int] = set()

    def read(self, offset: int, target: Tensor) -> None:
        try:
            super().read(offset, target)
        finally:
            self._require_unchanged()  # Afterwards, to notice a write during the read too.

    def mapped(self, offset: int, size: int) -> Tensor:
        """A entry. Those of one state_dict share a mapping, since a process has few."""
        self._require_unchanged()
        mapping = self._mapping() if self._mapping else None
        # A private mapping keeps what was written to it, which the file's next reader must not see.
        if mapping is None or offset in self._mapped_offsets:
            mapping = Mapping(self.descriptor, 0, self.size, shared=False)
            self._mapping, self._mapped_offsets = weakref.ref(mapping), set()
        self._mapped_offsets.add(offset)
        return mapping.tensor(offset, size)

    def _require_unchanged(self) -> None:
        now = os.fstat(self.descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._modified):
            raise OSError(
                f"{self.path} was overwritten or cut short while a model's offloaded weights were "
                "in it: load the model again"
            ) from None


class _Dead(NamedTuple):
    start: int
    end: int
    forks: range
    """Those that happened while it lived."""


class SpillFile(WeightFile):
    """Our own file. It has no name, so it goes with its last extent or its last process.

    Its `path` is its folder. Only the process that made it hands out its space and takes it back.
    """

    def __init__(self, folder: Path | None) -> None:
        folder = folder or default_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(prefix="remotetensor-", dir=folder) as file:
                super().__init__(folder, os.dup(file.fileno()))
        except OSError as error:
            raise unwritable(error, folder) from None
        self._process = os.getpid()
        self._end = 0
        self._gaps: list[tuple[int, int]] = []  # In order, and apart from each other and the end.
        self._dead: collections.deque[_Dead] = collections.deque()
        self._lent: list[_Dead] = []
        self._lent_to: list[int] = []
        self._lock = threading.Lock()
        with forks.lock:
            forks.owned.add(self)

    def is_ours(self) -> bool:
        # A server written in C may fork without telling Python, and a process id may be reused.
        return os.getpid() == self._process and self in forks.owned

    def read(self, offset: int, target: Tensor) -> None:
        if self._lent and self.is_ours():
            self._reclaim()  # Nothing tells us when a child exits.
        super().read(offset, target)

    def store(self, data: memoryview) -> "Extent":
        self._reclaim()
        with forks.lock:
            extent = Extent(self, self._allocate(_whole_pages(len(data))), len(data))
        try:
            self.write(extent.offset, data)
        except OSError:
            extent.release()  # The traceback would keep it, on a disk that is full.
            raise
        return extent

    def write(self, offset: int, data: memoryview) -> None:
        try:
            while data:
                count = os.pwrite(self.descriptor, data, offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            raise unwritable(error, self.path) from None

    def release(self, offset: int, size: int, born: int) -> None:
        if self.is_ours():
            self._dead.append(_Dead(offset, offset + _whole_pages(size), range(born, forks.count)))
            self._reclaim()

    def _allocate(self, size: int) -> int:
        with self._lock:
            for index, (start, end) in enumerate(self._gaps):
                if end - start >= size:
                    self._gaps[index : index + 1] = [(start + size, end)] * (start + size < end)
                    return start
            self._end += size
            return self._end - size

    def _reclaim(self) -> None:
        """The garbage collector may get here in a thread that holds the lock."""
        while not self._lock.locked():
            with self._lock:
                self._free_the_dead()
            if not self._dead:
                break

    def _free_the_dead(self) -> None:
        dead = [self._dead.popleft() for _ in range(len(self._dead))]
        children = forks.living_children()
        if children != self._lent_to:
            dead, self._lent, self._lent_to = dead + self._lent, [], children
        for extent in dead:
            if any(child in extent.forks for child in children):
                self._lent.append(extent)
            else:
                self._free(extent.start, extent.end)

    def _free(self, start: int, end: int) -> None:
        freed = start, end - start
        first = last = bisect.bisect(self._gaps, (start, end))
        if first > 0 and self._gaps[first - 1][1] == start:
            start = self._gaps[first := first - 1][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end, last = self._gaps[last][1], last + 1
        if end < self._end:
            self._gaps[first:last] = [(start, end)]
            native.punch_hole(self.descriptor, *freed)
        else:
            self._gaps[first:], self._end = [], start
            with contextlib.suppress(OSError):  # The space is reused all the same.
                os.ftruncate(self.descriptor, start)


def _whole_pages(size: int) -> int:
    return max(-(-size // mmap.PAGESIZE), 1) * mmap.PAGESIZE


class Extent:
    """A range of a `SpillFile` that starts a page. It is freed with this object."""

    def __init__(self, file: SpillFile, offset: int, size: int) -> None:
        self.file, self.offset, self.size, self._born = file, offset, size, forks.count
        self.release = weakref.finalize(self, file.release, offset, size, self._born)
        self.release.atexit = False

    def is_ours_alone(self) -> bool:
        """Whether no other process can read it. Hold `forks.lock` for as long as that matters."""
        return self.file.is_ours() and all(n < self._born for n in forks.living_children())
