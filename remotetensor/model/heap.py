"""Gives back the memory that weights took while they were read, one after another."""

from torch import Tensor

from remotetensor.backend import native
from remotetensor.weights.base import WrappedWeight

_ELEMENTS_BETWEEN_TRIMS = 1 << 21


class Trimmer:
    """Small allocations split the gaps that they leave, which would add up to the whole model."""

    def __init__(self) -> None:
        self._elements = 0

    def note_read(self, weight: Tensor) -> None:
        self._elements += weight.numel() if isinstance(weight, WrappedWeight) else 0
        if self._elements >= _ELEMENTS_BETWEEN_TRIMS:
            self._elements = 0
            native.trim_heap()
