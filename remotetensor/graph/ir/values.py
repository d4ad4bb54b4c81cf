"""A graph's values: what is known of each before it runs, and where they lie among arguments."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remotetensor._torch.modes import disable_torch_function
from remotetensor._torch.symbolic import size_and_example
from remotetensor.core import storage
from remotetensor.dispatch.call_info import LEAVES, SEQUENCES
from remotetensor.weights import WrappedWeight

# An int, or an expression for a size that varies. Two are equal only if they always are.
Size = Any

_MAX_RANK = 8


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None
    """torch's layout: the dimensions from outermost to innermost. None if not known to be dense."""
    example_shape: tuple[int, ...] = ()
    """The shape in the call that was recorded, for choosing between algorithms."""
    ordinary: bool = True
    """False if kernels cannot read it: it is sparse, say, or a wrapper around other tensors."""
    device: torch.device | None = dataclasses.field(default=None, compare=False)
    """Where torch had it when it was recorded. None for a value that a pass has added."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_contiguous(self) -> bool:
        spread = [dim for dim in self.order or () if self.shape[dim] != 1]
        return self.order is not None and spread == sorted(spread)

    def reshaped(self, shape: Sequence[Size]) -> "TensorInfo":
        return TensorInfo(tuple(shape), self.dtype, ordinary=self.ordinary)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


# A tensor's description, `int` or `float` for a number, a tuple of these, or None for all else.
Info = TensorInfo | type | tuple[Any, ...] | None


class Value:
    info: Info


def substitute(value: Any, convert: Callable[[Any], Any], kind: Any = Value) -> Any:
    """Copies nested arguments, with `convert` applied to each item of a kind."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, SEQUENCES):
        items = list(value)
        for at, item in enumerate(items):  # With few calls, since a trace comes here so often.
            if type(item) not in LEAVES:
                is_one = isinstance(item, kind)
                items[at] = convert(item) if is_one else substitute(item, convert, kind)
        if type(value) is torch.Size and all(type(item) is int for item in items):
            return torch.Size(items)  # `x.new(size)` reads a mere tuple as data.
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: substitute(x, convert, kind) for key, x in value.items()} if value else {}
    if isinstance(value, slice):
        return slice(*substitute((value.start, value.stop, value.step), convert, kind))
    return value


def describe(value: Any) -> Info:
    if isinstance(value, torch.Tensor):
        with disable_torch_function():
            return _describe_tensor(value)
    if isinstance(value, list | tuple):
        return tuple(map(describe, value))
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return int
    return float if isinstance(value, float | torch.SymFloat) else None


def _describe_tensor(tensor: torch.Tensor) -> TensorInfo:
    if tensor.is_nested:
        return TensorInfo((), tensor.dtype, ordinary=False)
    sizes = [size_and_example(size) for size in tensor.shape]
    example = tuple(size for _, size in sizes)
    ordinary = (
        storage.has_ordinary_memory(tensor)
        and not (isinstance(tensor, WrappedWeight) or tensor.is_complex() or tensor.is_neg())
        and len(sizes) <= _MAX_RANK
    )
    strides = [size_and_example(stride)[1] for stride in tensor.stride()] if ordinary else None
    order = None if strides is None else _dense_order(example, strides)
    shape = tuple(size for size, _ in sizes)
    return TensorInfo(shape, tensor.dtype, order, example, ordinary, tensor.device)


def _dense_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    covered = 1
    for dim in reversed(order):
        if shape[dim] != 1 and strides[dim] != covered:
            return None
        covered *= shape[dim]
    return tuple(order)
