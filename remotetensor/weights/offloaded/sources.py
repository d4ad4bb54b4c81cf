"""Where an offloaded weight's bytes wait. Tensors here are plain, flat and uint8."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from remotetensor.weights.offloaded import forks
from remotetensor.weights.offloaded.files import CheckpointFile, WeightFile
from remotetensor.weights.offloaded.safetensors_header import Entry
from remotetensor.weights.offloaded.spill import Spilled

_STAGED_AT_ONCE = 1 << 22  # Torch rounds pinned memory up to a power of two.
_GRAIN = 32768  # Torch copies up to this many elements on the calling thread.


def _copy(target: Tensor, source: Tensor) -> None:
    """A forked child would wait for ever for torch's threads, which it did not inherit."""
    if forks.is_child and target.is_cpu:
        for piece, values in zip(target.split(_GRAIN), source.split(_GRAIN), strict=True):
            piece.copy_(values)
    else:
        target.copy_(source, non_blocking=True)


@dataclass
class InMemory:
    data: Tensor

    file = None
    is_checkpoint = False

    def read_into(self, target: Tensor) -> None:
        _copy(target, self.data)

    def read_ahead(self) -> None:
        pass

    def part(self, start: int, size: int) -> "InMemory":
        return InMemory(self.data[start : start + size])

    def alias(self) -> Tensor:
        return self.data

    def overwrite(self, data: Tensor) -> None:
        _copy(self.data, data)

    def share(self) -> None:
        self.data.share_memory_()

    def is_shared(self) -> bool:
        return bool(self.data.is_shared())


class InFile(NamedTuple):
    contents: CheckpointFile | Spilled
    offset: int
    size: int
    conversion: tuple[torch.dtype, torch.dtype] | None = None
    """From a checkpoint's dtype to the model's. `size` is in the file."""

    @staticmethod
    def of(entry: Entry) -> "InFile":
        return InFile(entry.file, entry.offset, entry.size)

    def converted(self, stored: torch.dtype | None, wanted: torch.dtype | None) -> "InFile":
        """Read in another dtype than the one that it is stored in."""
        conversion = (stored, wanted) if stored and wanted and stored != wanted else None
        return self._replace(conversion=conversion)

    @property
    def file(self) -> WeightFile:
        return self.contents.file if isinstance(self.contents, Spilled) else self.contents

    @property
    def is_checkpoint(self) -> bool:
        """Then it can be neither overwritten nor shared."""
        return isinstance(self.contents, CheckpointFile)

    def read_into(self, target: Tensor) -> None:
        if target.is_cpu and not self.conversion:
            return self.contents.read(self.offset, target)
        stored, wanted = self.conversion or (torch.uint8, torch.uint8)
        room = min(self.size, _STAGED_AT_ONCE)
        for index, piece in enumerate(target.view(wanted).split(room // stored.itemsize)):
            # A GPU copies later. Torch reuses a pinned piece once that is done.
            size, pins = len(piece) * stored.itemsize, not target.is_cpu
            staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pins)
            self.contents.read(self.offset + index * room, staged)
            _copy(piece, staged.view(stored))

    def read_ahead(self) -> None:
        self.contents.read_ahead(self.offset, self.size)

    @property
    def converted_size(self) -> int:
        stored, wanted = self.conversion or (torch.uint8, torch.uint8)
        return self.size // stored.itemsize * wanted.itemsize

    def part(self, start: int, size: int) -> "InFile":
        """The range is that of the converted bytes."""
        stored, wanted = (dtype.itemsize for dtype in self.conversion or (torch.uint8,) * 2)
        return self._replace(
            offset=self.offset + start * stored // wanted, size=size * stored // wanted
        )

    def alias(self) -> Tensor | None:
        return None if self.conversion else self.contents.mapped(self.offset, self.size)

    def overwrite(self, data: Tensor) -> None:
        """Of a whole weight. If this raises, nothing changed."""
        cast(Spilled, self.contents).overwrite(data)

    def share(self) -> None:
        cast(Spilled, self.contents).share()

    def is_shared(self) -> bool:
        return isinstance(self.contents, Spilled) and self.contents.is_shared


class InPieces(NamedTuple):
    """Ranges of a checkpoint's files, one after another, such as a stack's experts."""

    pieces: tuple[InFile, ...]

    @property
    def file(self) -> WeightFile:
        return self.pieces[0].file

    @property
    def is_checkpoint(self) -> bool:
        return True

    def read_into(self, target: Tensor) -> None:
        sizes = [piece.converted_size for piece in self.pieces]
        for piece, part in zip(self.pieces, target.split(sizes), strict=True):
            piece.read_into(part)

    def read_ahead(self) -> None:
        for piece in self.pieces:
            piece.read_ahead()

    def part(self, start: int, size: int) -> "InPieces":
        found = []
        for piece in self.pieces:
            first, end = max(start, 0), min(start + size, piece.converted_size)
            if first < end:
                found.append(piece.part(first, end - first))
            start -= piece.converted_size
        return InPieces(tuple(found))

    def alias(self) -> None:
        return None

    def is_shared(self) -> bool:
        return False


Source = InMemory | InFile | InPieces
