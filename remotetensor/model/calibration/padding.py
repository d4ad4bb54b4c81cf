"""Tells which rows of a matmul's input are padding that an example's masks hide."""

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def _visible(name: Any, mask: Any) -> Tensor | None:
    """[batch, length], if an argument of this name is a mask."""
    # A global attention mask marks the few tokens that see all others, and hides none.
    if not isinstance(mask, Tensor) or not isinstance(name, str) or "global" in name:
        return None
    if name.endswith("key_padding_mask") and mask.dim() == 2:
        return mask == 0
    if not name.endswith("attention_mask") or mask.dim() not in (2, 4) or not mask.numel():
        return None
    is_added = mask.is_floating_point() and mask.max() <= 0
    visible = mask == 0 if is_added else mask != 0
    return visible if mask.dim() == 2 else visible.flatten(1, 2).any(1)


class Padding:
    def __init__(self, arguments: Iterable[tuple[Any, Any]]) -> None:
        # By their size. Where two are alike, as an encoder's and a decoder's may be, both count.
        self._masks: dict[int, Tensor] = {}
        for mask in (_visible(name, value) for name, value in arguments):
            if mask is not None and not mask.all():
                other = self._masks.get(mask.numel(), mask)
                self._masks[mask.numel()] = mask & other.reshape_as(mask)
        self._is_sequence_first = False
        self._hidden: collections.deque[Tensor] = collections.deque(maxlen=8)
        """Checksums of the padding in the latest inputs."""
        self._gathered: Tensor | None = None

    def note_batch(self, shape: torch.Size, is_sequence_first: bool) -> None:
        if (mask := self._masks.get(shape[0] * shape[1])) is not None:
            self._is_sequence_first = is_sequence_first or shape[:2] != mask.shape

    def visible(self, rows: Tensor, is_in_order: bool) -> Tensor | None:
        """A flag for each row of a contiguous float32 matrix, or None for all of them."""
        if not self._masks:
            return None
        checksums = rows.view(torch.int32).sum(1)
        if is_in_order and (mask := self._masks.get(len(rows))) is not None:
            flags = (mask.T if self._is_sequence_first else mask).flatten()
            self._hidden.append(checksums[~flags])
            self._gathered = None
            return flags
        # An expert's first layer takes copies of some rows, and its next has as many.
        if self._hidden and (found := torch.isin(checksums, torch.cat([*self._hidden]))).any():
            self._gathered = ~found
        elif self._gathered is not None and len(self._gathered) != len(rows):
            self._gathered = None
        return self._gathered
