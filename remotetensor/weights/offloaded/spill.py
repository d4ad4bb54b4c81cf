"""Weights in our own file, which behave as a process's memory does: a fork copies on write.

A write goes to a new extent, and the weight and its mapped tensors then move there. So a write
that fails changes nothing, and no other process sees one. Mapped tensors write straight to the
file while the extent is this process's alone. Otherwise they are mapped privately, and the weight
is read from that mapping for as long as they live.
"""

import contextlib
import ctypes
import os
import weakref
from pathlib import Path

from torch import Tensor

from remotetensor.weights.offloaded import forks
from remotetensor.weights.offloaded.files import Extent, Mapping, SpillFile

_COMPARED_AT_ONCE = 1 << 20


class Spill:
    """Makes a file in a folder whenever this process needs one and has none."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: weakref.ref[SpillFile] | None = None

    def store(self, data: memoryview) -> Extent:
        with forks.lock:
            file = self._file() if self._file else None
            if file is None or not file.is_ours():
                self._file = weakref.ref(file := SpillFile(self._folder))
        return file.store(data)


class Spilled:
    """One weight's bytes. Its offsets count from the first of them."""

    def __init__(self, spill: Spill, data: Tensor) -> None:
        self._spill, self._extent = spill, spill.store(data.numpy().data)
        self._mapping: weakref.ref[Mapping] | None = None
        self._private: Mapping | None = None
        """The mapping, while it may hold writes that the file does not."""
        self.is_shared = False
        """Whether forked processes are meant to see each other's writes."""

    @property
    def file(self) -> SpillFile:
        return self._extent.file

    def read(self, offset: int, target: Tensor) -> None:
        if self._private:
            self._settle()
        if private := self._private:
            # Not `copy_`: torch's threads hang in a forked child.
            ctypes.memmove(target.data_ptr(), private.address + offset, target.nbytes)
        else:
            extent = self._extent
            extent.file.read(extent.offset + offset, target)

    def read_ahead(self, offset: int, size: int) -> None:
        extent = self._extent
        extent.file.read_ahead(extent.offset + offset, size)

    def mapped(self, offset: int, size: int) -> Tensor:
        """An alias: it sees every later write to the weight, and the weight sees its writes."""
        with forks.lock:
            if self._private and self._extent.is_ours_alone():
                self._settle()
            if (mapping := self._live_mapping()) is None:
                extent, shared = self._extent, self.is_shared or self._extent.is_ours_alone()
                mapping = Mapping(extent.file.descriptor, extent.offset, extent.size, shared)
                self._mapping, self._private = weakref.ref(mapping), None if shared else mapping
                _mapped.add(self)
            return mapping.tensor(offset, size, owner=self)

    def overwrite(self, data: Tensor) -> None:
        if self.is_shared:
            self._extent.file.write(self._extent.offset, data.numpy().data)
        else:
            self._move_to(self._spill.store(data.numpy().data))

    def share(self) -> None:
        """With the processes that are forked from now on, and not with earlier ones."""
        with forks.lock:
            if not self.is_shared and (self._private or not self._extent.is_ours_alone()):
                self.overwrite(self.mapped(0, self._extent.size))
            self.is_shared = True

    def _live_mapping(self) -> Mapping | None:
        return self._mapping() if self._mapping else None

    def _move_to(self, extent: Extent) -> None:
        with forks.lock:
            mapping, shared = self._live_mapping(), extent.is_ours_alone()
            if mapping:
                mapping.point_at(extent.file.descriptor, extent.offset, shared)
            self._extent, self._private = extent, None if shared else mapping

    def _settle(self) -> None:
        """Gives up a private mapping that has no tensors left, once the file has its writes."""
        if not (private := self._private) or private.buffers:
            return
        # On a full disk the writes stay in memory.
        with forks.lock, contextlib.suppress(OSError):
            if self._private is private and not private.buffers:
                if self._differs_from_file(private):
                    self._move_to(self._spill.store(private.memory()))
                self._mapping = self._private = None

    def _differs_from_file(self, mapping: Mapping) -> bool:
        extent, memory = self._extent, mapping.memory()
        for start in range(0, extent.size, _COMPARED_AT_ONCE):
            held = bytes(memory[start : start + _COMPARED_AT_ONCE])
            if held != os.pread(extent.file.descriptor, len(held), extent.offset + start):
                return True
        return False

    def _make_private(self) -> None:
        if not (self._private or self.is_shared) and (mapping := self._live_mapping()):
            mapping.point_at(self._extent.file.descriptor, self._extent.offset, shared=False)
            self._private = mapping


_mapped: weakref.WeakSet[Spilled] = weakref.WeakSet()


def _make_mappings_private() -> None:
    for spilled in _mapped:
        spilled._make_private()


forks.preparations.append(_make_mappings_private)
