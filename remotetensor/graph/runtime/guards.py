"""What must still be true for a graph to run again. Guards run in every call, so they are brief."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from remotetensor._torch.modes import disable_torch_function
from remotetensor.dispatch import overrides
from remotetensor.dispatch.call_info import Function
from remotetensor.weights import WrappedWeight
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight

InputGuard = Callable[[Any], bool]
"""Whether a graph serves a call with these inputs. If not, it is kept for other calls."""

StateGuard = Callable[[], bool]
"""Whether something that a graph was made from is unchanged. If not, the graph is replaced."""


def same_implementations(functions: set[Function | None]) -> StateGuard:
    before = overrides.implemented & functions
    return lambda: overrides.implemented & functions == before


def quantization_of(weight: torch.Tensor) -> Hashable:
    """All that a graph assumes of a weight's quantization. Its bytes are looked up in each call."""
    if isinstance(weight, WrappedWeight) and weight.shared.successor is not None:
        weight.catch_up()  # If it was widened through an alias, it changes only at its next use.
    return (weight.transposed, weight.matrix) if isinstance(weight, QuantizedWeight) else None


def layout_of(x: torch.Tensor) -> tuple[Any, ...]:
    """All that a graph assumes of a tensor. Call it with torch functions disabled."""
    # In this order, as the first may change the type.
    wrapping = isinstance(x, WrappedWeight) and (quantization_of(x), type(x))
    return x.shape, x.dtype, x.stride() if x.layout == torch.strided else x.layout, wrapping


class SameLayouts:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        self._before = self._read()

    def __call__(self) -> bool:
        return self._read() == self._before

    def holds_but_for_storage(self) -> bool:
        return [x[:3] for x in self._read()] == [x[:3] for x in self._before]

    def _read(self) -> list[Any]:
        with disable_torch_function():
            return [(*layout_of(x), type(x)) for x in self.tensors]
