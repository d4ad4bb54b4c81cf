"""The packed matrices of csrc/common/quantized.h, taken apart and put together in plain torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.weights.quantized.formats import NUMBERED, Format

PANEL_ROWS = 16
BLOCK_COLS = 32
FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_INT8_BIAS = 128


class Blocks(NamedTuple):
    """weight[r, c] = scales[r, c // 32] * codes[r, c] + offsets[r, c // 32]"""

    format: Format
    codes: Tensor
    """int8."""
    scales: Tensor
    offsets: Tensor | None
    """As the format stores them: they may be zero points."""

    def added(self) -> Tensor | None:
        """The offsets, in float32."""
        if self.offsets is None:
            return None
        offsets = self.offsets.float()
        return -offsets * self.scales if self.format.offsets == "zero_points" else offsets

    def values(self, dtype: torch.dtype) -> Tensor:
        codes, scales = by_block(self.codes), self.scales.float().unsqueeze(2)
        if self.offsets is None:
            values = codes * scales
        elif self.format.offsets == "zero_points":
            values = (codes - self.offsets.float().unsqueeze(2)).mul_(scales)
        else:
            values = (codes * scales).add_(self.offsets.unsqueeze(2))
        largest = torch.finfo(dtype).max
        return self._as_matrix(values).clamp(-largest, largest).to(dtype).contiguous()

    def steps(self, values: Tensor) -> Tensor:
        """The codes that would give the values, unrounded. They are 0 where a scale is."""
        values = by_block(values.float())
        if (offsets := self.added()) is not None:
            values = values - offsets.unsqueeze(2)
        return self._as_matrix((values / self.scales.unsqueeze(2)).nan_to_num_(0, 0, 0))

    def nearest_codes(self, values: Tensor) -> Tensor:
        return self.steps(values).round_().clamp_(*self.format.codes).to(torch.int8)

    def rows(self, rows: slice) -> "Blocks":
        offsets = None if self.offsets is None else self.offsets[rows]
        return Blocks(self.format, self.codes[rows], self.scales[rows], offsets)

    def where(self, blocks: Tensor, other: "Blocks") -> "Blocks":
        """As torch.where, with a condition for each block. Both have the same format."""
        offsets = self.offsets
        if offsets is not None and other.offsets is not None:
            offsets = offsets.where(blocks, other.offsets)
        codes = by_block(self.codes).where(blocks.unsqueeze(2), by_block(other.codes))
        return Blocks(
            self.format, self._as_matrix(codes), self.scales.where(blocks, other.scales), offsets
        )

    def _as_matrix(self, blocks: Tensor) -> Tensor:
        return blocks.flatten(1)[:, : self.codes.size(1)]


def by_block(matrix: Tensor) -> Tensor:
    """[rows, blocks, 32], with zeros after the last column."""
    rows, cols = matrix.shape
    padded = F.pad(matrix, (0, -cols % BLOCK_COLS)) if cols % BLOCK_COLS else matrix
    return padded.reshape(rows, -(-cols // BLOCK_COLS), BLOCK_COLS)


class Rows(NamedTuple):
    """A packed matrix or stack with its panels undone, and its codes left as they are."""

    codes: Tensor
    """uint8 [..., rows, blocks, 4 * bits]: each row's words."""
    scales: Tensor
    """[..., rows, blocks]"""
    offsets: Tensor | None


def _fields(packed: Tensor, format: Format) -> list[Tensor]:
    """Views of the words, the scales and any offsets, each [..., panels, 16, blocks, n]."""
    code_bytes = PANEL_ROWS * BLOCK_COLS * format.bits // 8
    words = packed[..., :code_bytes].view(torch.int32).unflatten(-1, (-1, PANEL_ROWS))
    factors = packed[..., code_bytes:].view(format.factors).unflatten(-1, (-1, PANEL_ROWS))
    return [x.movedim(-1, -3) for x in (words, *factors.split(1, -2))]


def to_rows(packed: Tensor, format: Format, rows: int) -> Rows:
    words, scales, *offsets = (
        x.flatten(-4, -3)[..., :rows, :, :].clone(memory_format=torch.contiguous_format)
        for x in _fields(packed, format)
    )
    return Rows(
        words.view(torch.uint8), scales.squeeze(-1), offsets[0].squeeze(-1) if offsets else None
    )


def from_rows(given: Rows, format: Format, empty: Callable[..., Tensor] | None = None) -> Tensor:
    """`empty` makes the uint8 result from its shape."""
    *leading, rows, blocks = given.scales.shape
    factors = [x.unsqueeze(-1) for x in given[1:] if x is not None]
    size = PANEL_ROWS * (given.codes.size(-1) + len(factors) * format.factors.itemsize)
    packed = (empty or given.codes.new_empty)((*leading, -(-rows // PANEL_ROWS), blocks, size))
    sources, more = [given.codes, *factors], (0, 0, 0, 0, 0, -rows % PANEL_ROWS)
    if rows % PANEL_ROWS:
        sources = [F.pad(x, more) for x in factors]
        sources.insert(0, F.pad(given.codes, more, value=_INT8_BIAS * (format.bits == 8)))
    for target, source in zip(_fields(packed, format), sources, strict=True):
        target.copy_(source.view(target.dtype).unflatten(-3, (-1, PANEL_ROWS)))
    return packed


def unpack(packed: Tensor, format: Format, rows: int, cols: int) -> Blocks:
    """The rows of a stack's matrices follow one another."""
    codes, scales, offsets = to_rows(packed, format, rows)
    words = codes.unflatten(-1, (-1, 4))
    codes = torch.cat([words & 15, words >> 4], dim=-1) if format.bits == 4 else words ^ _INT8_BIAS
    codes = codes.flatten(-3).flatten(0, -2)[:, :cols].view(torch.int8)
    return Blocks(
        format, codes, scales.flatten(0, -2), None if offsets is None else offsets.flatten(0, -2)
    )


def pack(matrix: Blocks, leading: tuple[int, ...] = ()) -> Tensor:
    """As a stack of `leading` matrices, if that is given."""
    words = by_block(matrix.codes).view(torch.uint8).contiguous()
    if matrix.format.bits == 8:
        words = words ^ _INT8_BIAS
    else:
        low, high = words.unflatten(2, (-1, 2, 4)).unbind(3)
        words = (low | high << 4).flatten(2)
    parts: Any = (x if x is None else x.unflatten(0, (*leading, -1)) for x in (words, *matrix[2:]))
    return from_rows(Rows(*parts), matrix.format)


def dequantize(packed: Tensor, format: int, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """What the kernel of this name computes, for where that cannot run."""
    return unpack(packed, NUMBERED[format], rows, cols).values(dtype)
