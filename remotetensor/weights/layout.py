"""Where a wrapped weight's elements would lie, if it had memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function


class Matrices(NamedTuple):
    """Whole matrices of a stack."""

    places: tuple[tuple[int, ...], tuple[int, ...], int]
    """The shape, strides and offset of their numbers."""
    is_transposed: bool


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        with disable_torch_function():
            offset = int(tensor.storage_offset())
            return Layout(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

    def arrange(self, values: Tensor) -> Tensor:
        """The values with these strides, at the start of their storage."""
        if (values.stride(), values.storage_offset()) == (self.strides, 0):
            return values
        return values.new_empty_strided(self.shape, self.strides).copy_(values)

    def view_of(self, values: Tensor) -> Tensor:
        """The view that has this layout, of a tensor that fills its storage."""
        if self.dtype != values.dtype:
            unused = values.nbytes % self.dtype.itemsize // values.itemsize
            values = values.as_strided((values.numel() - unused,), (1,)).view(self.dtype)
        return values.as_strided(self.shape, self.strides, self.offset)

    def stacked(self, leading: tuple[int, ...]) -> "Layout":
        """Of a new tensor with these leading dimensions, and matrices like its own."""
        shape = (*leading, *self.shape[-2:])
        return Layout(shape, (*dense_strides(shape)[:-2], *self.strides[-2:]), 0, self.dtype)

    def among_matrices(self, stack: "Layout") -> Matrices | None:
        """What this view is made of, if that is whole matrices of a dense stack."""
        own, theirs = (list(zip(x.shape, x.strides, strict=True))[-2:] for x in (self, stack))
        if own not in (theirs, theirs[::-1]) or self.dtype != stack.dtype:
            return None
        shape, size = self.shape[:-2], math.prod(stack.shape[-2:])
        steps = [size if count == 1 else x for count, x in zip(shape, self.strides, strict=False)]
        start = self.offset - stack.offset
        last = start + sum((count - 1) * x for count, x in zip(shape, steps, strict=True))
        if any(x % size for x in (start, *steps)) or not 0 <= start <= last < math.prod(
            stack.shape
        ):
            return None
        return Matrices((shape, tuple(x // size for x in steps), start // size), own != theirs)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
