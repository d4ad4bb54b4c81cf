"""Where a wrapped weight's elements would lie, if it had memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function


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
