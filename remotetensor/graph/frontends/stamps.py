"""Notes how a weight is when it is frozen, to tell later whether it has been written."""

import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.tensors import read_version, version_of
from remotetensor.backend import native
from remotetensor.core import storage
from remotetensor.core.tensor import ORDINARY_TYPES
from remotetensor.graph.frontends.exposure import Memory
from remotetensor.graph.state import aspects
from remotetensor.graph.state.aspects import Fact
from remotetensor.weights.base import WrappedWeight, parts_of

# Batch norm updates its statistics without counting a write, so small buffers are compared whole.
SMALL_BYTES = 1 << 14

# Where a larger one is sampled. Not at its start, where an embedding has its row for padding.
_PLACES = (0.29, 0.62, 0.9999999)

_VERSION = aspects.called(read_version)
_VERSIONS = aspects.called(lambda weights: list(map(version_of, weights)))
_ADDRESS = aspects.Aspect(native.Reading.LAYOUT, True)


def _memory(address: int, count: int, unit: int) -> Any:
    layout = {"data": (address, True), "shape": (count,), "typestr": f"=u{unit}", "version": 3}
    return numpy.asarray(types.SimpleNamespace(__array_interface__=layout))


def _is_readable(x: Tensor) -> bool:
    is_usual = type(x) in ORDINARY_TYPES and storage.is_in_host_memory(x)
    return is_usual and x.numel() > 0 and not storage.has_outgrown(x)


def _is_dense(x: Tensor) -> bool:
    return _is_readable(x) and x.nbytes == storage.span_bytes(x)


def _is_compared_whole(weight: Tensor) -> bool:
    is_small = _is_dense(weight) and weight.nbytes <= SMALL_BYTES
    return is_small and not isinstance(weight, torch.nn.Parameter)


def shows_every_write(weight: Tensor) -> bool:
    """To its stamp's quick checks. A wrapped weight hands out no memory. Dispatch is off."""
    return isinstance(weight, WrappedWeight) or not weight.numel() or _is_compared_whole(weight)


def checksum(weight: Tensor) -> list[int]:
    """Of the bytes that it spans. Dispatch is off."""
    parts = filter(_is_readable, parts_of(weight))
    return [native.digest(part.data_ptr(), storage.span_bytes(part)) for part in parts]


class Stamp:
    """Dispatch is off when it is made."""

    def __init__(self, weight: Tensor, follows_writes: bool) -> None:
        self.weight = weight
        watched = [(weight, _VERSION)] if not weight.is_inference() else []
        parts = parts_of(weight) if follows_writes else []
        if not follows_writes:
            watched.append((weight, aspects.LAYOUT))
        elif isinstance(weight, WrappedWeight):
            # Its parts count the writes through `.data` too.
            watched = [(x, _VERSION) for x in parts if not x.is_inference()]
            watched.append((weight, aspects.ATTRIBUTES))
        watched += [(part, _ADDRESS) for part in parts]
        self.facts = [Fact(x, aspect, aspect.read(x)) for x, aspect in watched]
        self.samples = [_places_in(x, weight) for x in parts if _is_dense(x)]
        # Or another tensor could come to lie at the same address.
        self._memories = [Memory.of(x) for x in parts if storage.has_storage(x)]
        is_watched = self._memories and not shows_every_write(weight)
        self.watch = self._memories[0].watch() if is_watched else None
        self.exposures = 0
        """Those of the watch that have been found harmless."""
        self.compared_at: list[int] = []
        """The latest calls in which that took a checksum."""
        self._checksum = checksum(weight) if follows_writes else None

    def has_changed(self) -> bool:
        """Thorough, and as slow as reading the weight."""
        if any(fact.has_changed() for fact in self.facts):
            return True
        with disable_torch_function():
            return self._checksum is not None and checksum(self.weight) != self._checksum


def facts_of(stamps: list[Stamp]) -> list[Fact]:
    """All of theirs, in the form that is checked soonest."""
    facts = [fact for stamp in stamps for fact in stamp.facts]
    counted = [x for x in facts if x.aspect is _VERSION]
    versions = Fact([x.subject for x in counted], _VERSIONS, tuple(x.values[0] for x in counted))
    return [versions, *(x for x in facts if x.aspect is not _VERSION)]


def _places_in(part: Tensor, weight: Tensor) -> tuple[int, Any]:
    """The size of a word, and the addresses of some, in words."""
    unit = 1 if (part.data_ptr() | part.nbytes) % 4 else 4
    count = part.nbytes // unit
    sampled = numpy.array([int(x * count) for x in _PLACES])
    places = numpy.arange(count) if _is_compared_whole(weight) else sampled
    return unit, places + part.data_ptr() // unit


def same_samples(stamps: Iterable[Stamp]) -> Callable[..., bool]:
    """A quick check for operators that count no write, as collectives and fused optimizers.

    It reads memory by its address, so call it only while the stamps' facts hold.
    """
    samples = [sample for stamp in stamps for sample in stamp.samples]
    readings = []
    for unit in {unit for unit, _ in samples}:
        places = numpy.concatenate([some for each, some in samples if each == unit])
        first, last = int(places.min()), int(places.max())
        take, offsets = _memory(first * unit, last - first + 1, unit).take, places - first
        readings.append((take, offsets, take(offsets).tobytes()))

    def hold(*_: Any) -> bool:
        for take, offsets, before in readings:  # noqa: SIM110
            if take(offsets).tobytes() != before:
                return False
        return True

    return hold
