"""The packed matrices of csrc/common/quantized.h, taken apart and put together in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL_ROWS = 16
BLOCK_COLS = 32
BITS = {"int8": 8, "int4": 4}
CODES = {"int8": (-127, 127), "int4": (0, 15)}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_INT4_BLOCK_BYTES = 320
_FACTOR_BYTES = 2 * PANEL_ROWS


class Blocks(NamedTuple):
    """weight[r, c] = scales[r, c // 32] * codes[r, c] + offsets[r, c // 32]"""

    codes: Tensor
    """int8."""
    scales: Tensor
    """bfloat16."""
    offsets: Tensor | None
    """bfloat16. Only int4 has them."""

    @property
    def format(self) -> str:
        return "int8" if self.offsets is None else "int4"

    def values(self, dtype: torch.dtype) -> Tensor:
        values = by_block(self.codes) * self.scales.float().unsqueeze(2)
        if self.offsets is not None:
            values += self.offsets.unsqueeze(2)
        largest = torch.finfo(dtype).max
        return self._as_matrix(values).clamp(-largest, largest).to(dtype).contiguous()

    def steps(self, values: Tensor) -> Tensor:
        """The codes that would give the values, unrounded. They are 0 where a scale is."""
        values = by_block(values.float())
        if self.offsets is not None:
            values = values - self.offsets.unsqueeze(2)
        return self._as_matrix((values / self.scales.unsqueeze(2)).nan_to_num_(0, 0, 0))

    def nearest_codes(self, values: Tensor) -> Tensor:
        return self.steps(values).round_().clamp_(*CODES[self.format]).to(torch.int8)

    def rows(self, rows: slice) -> "Blocks":
        offsets = None if self.offsets is None else self.offsets[rows]
        return Blocks(self.codes[rows], self.scales[rows], offsets)

    def where(self, blocks: Tensor, other: "Blocks") -> "Blocks":
        """As torch.where, with a condition for each block."""
        offsets = self.offsets
        if offsets is not None and other.offsets is not None:
            offsets = offsets.where(blocks, other.offsets)
        codes = by_block(self.codes).where(blocks.unsqueeze(2), by_block(other.codes))
        return Blocks(self._as_matrix(codes), self.scales.where(blocks, other.scales), offsets)

    def _as_matrix(self, blocks: Tensor) -> Tensor:
        return blocks.flatten(1)[:, : self.codes.size(1)]


def by_block(matrix: Tensor) -> Tensor:
    """[rows, blocks, 32], with zeros after the last column."""
    rows, cols = matrix.shape
    padded = F.pad(matrix, (0, -cols % BLOCK_COLS)) if cols % BLOCK_COLS else matrix
    return padded.reshape(rows, -(-cols // BLOCK_COLS), BLOCK_COLS)


def check_format(format: object) -> None:
    if not isinstance(format, str) or format not in BITS:
        raise ValueError(f"the format of weights is 'int8' or 'int4', not {format!r}")


def format_of(packed: Tensor) -> str:
    return "int4" if packed.size(2) == _INT4_BLOCK_BYTES else "int8"


def unpack(packed: Tensor, rows: int, cols: int) -> Blocks:
    panels, blocks, _ = packed.shape
    is_int4 = format_of(packed) == "int4"
    start = _FACTOR_BYTES * (1 + is_int4)
    factors = packed[..., :start].contiguous().view(torch.bfloat16).unflatten(2, (-1, PANEL_ROWS))
    factors = factors.permute(2, 0, 3, 1).reshape(-1, panels * PANEL_ROWS, blocks)[:, :rows]
    words = packed[..., start:].unflatten(2, (-1, PANEL_ROWS, 4)).permute(0, 3, 1, 2, 4)
    codes = torch.cat([words & 15, words >> 4], dim=-1) if is_int4 else words
    codes = codes.reshape(panels * PANEL_ROWS, -1)[:rows, :cols].to(torch.int8)
    return Blocks(codes, factors[0], factors[1] if is_int4 else None)


def pack(matrix: Blocks) -> Tensor:
    rows, cols = matrix.codes.shape
    more_rows, blocks = -rows % PANEL_ROWS, matrix.scales.size(1)
    factors = [F.pad(x, (0, 0, 0, more_rows)) for x in matrix[1:] if x is not None]
    pieces = [x.reshape(-1, PANEL_ROWS, blocks).mT.flatten().view(torch.uint8) for x in factors]
    words = F.pad(matrix.codes, (0, -cols % BLOCK_COLS, 0, more_rows)).view(torch.uint8)
    if matrix.offsets is not None:
        low, high = words.reshape(-1, 2, 4).unbind(1)
        words = low | high << 4
    panels = (rows + more_rows) // PANEL_ROWS
    pieces.append(words.reshape(panels, PANEL_ROWS, blocks, -1, 4).permute(0, 2, 3, 1, 4))
    return torch.cat([piece.reshape(panels, blocks, -1) for piece in pieces], dim=2)


def dequantize(packed: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """What the kernel of this name computes, for where that cannot run."""
    return unpack(packed, rows, cols).values(dtype)
