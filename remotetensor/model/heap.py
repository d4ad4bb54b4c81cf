"""Gives back the memory that weights took while they were read, one after another."""

from torch import Tensor

from remotetensor.backend import native
from remotetensor.weights.base import WrappedWeight

_ELEMENTS_BETWEEN_TRIMS = 1 << 21


class Trimmer:
    """Small allocations split the gaps that they leave, which would add up to the whole model."""

    def __init__(self, between: int = _ELEMENTS_BETWEEN_TRIMS) -> None:
        """It trims each time the amounts that it is told of reach `between`."""
        self._between, self._amount = between, 0

    def note_read(self, weight: Tensor) -> None:
        self.note(weight.numel() if isinstance(weight, WrappedWeight) else 0)

    def note(self, amount: int) -> None:
        self._amount += amount
        if self._amount >= self._between:
            self._amount = 0
            native.trim_heap()
