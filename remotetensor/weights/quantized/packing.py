"""The packed matrices of csrc/common/quantized.h, taken apart and put together in plain torch."""

from typing import NamedTuple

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
        values = by_block(self.codes) * self.scales.float().unsqueeze(2)
        if (offsets := self.added()) is not None:
            values += offsets.unsqueeze(2)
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


def unpack(packed: Tensor, format: Format, rows: int, cols: int) -> Blocks:
    panels, blocks, _ = packed.shape
    code_bytes = PANEL_ROWS * BLOCK_COLS * format.bits // 8
    factors = packed[..., code_bytes:].clone(memory_format=torch.contiguous_format)
    factors = factors.view(format.factors).unflatten(2, (-1, PANEL_ROWS))
    factors = factors.permute(2, 0, 3, 1).reshape(-1, panels * PANEL_ROWS, blocks)[:, :rows]
    words = packed[..., :code_bytes].unflatten(2, (-1, PANEL_ROWS, 4)).permute(0, 3, 1, 2, 4)
    codes = torch.cat([words & 15, words >> 4], dim=-1) if format.bits == 4 else words ^ _INT8_BIAS
    codes = codes.reshape(panels * PANEL_ROWS, -1)[:rows, :cols].to(torch.int8)
    return Blocks(format, codes, factors[0], None if format.offsets == "none" else factors[1])


def pack(matrix: Blocks) -> Tensor:
    rows, cols = matrix.codes.shape
    more_rows, blocks = -rows % PANEL_ROWS, matrix.scales.size(1)
    words = F.pad(matrix.codes, (0, -cols % BLOCK_COLS, 0, more_rows)).view(torch.uint8)
    if matrix.format.bits == 8:
        words = words ^ _INT8_BIAS
    else:
        low, high = words.reshape(-1, 2, 4).unbind(1)
        words = low | high << 4
    panels = (rows + more_rows) // PANEL_ROWS
    pieces = [words.reshape(panels, PANEL_ROWS, blocks, -1, 4).permute(0, 2, 3, 1, 4)]
    for factors in (matrix.scales, matrix.offsets):
        if factors is not None:
            padded = F.pad(factors, (0, 0, 0, more_rows)).reshape(-1, PANEL_ROWS, blocks)
            pieces.append(padded.mT.flatten().view(torch.uint8))
    return torch.cat([piece.reshape(panels, blocks, -1) for piece in pieces], dim=2)


def dequantize(packed: Tensor, format: int, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """What the kernel of this name computes, for where that cannot run."""
    return unpack(packed, NUMBERED[format], rows, cols).values(dtype)
