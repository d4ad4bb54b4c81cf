"""Integers with a scale and a zero point for each group of inputs, as every method stores them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.backend import host
from remotetensor.weights.quantized import packing
from remotetensor.weights.quantized.formats import FORMATS
from remotetensor.weights.quantized.packing import BLOCK_COLS, Blocks
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight
from remotetensor.weights.quantized.reordered import ReorderedWeight


def word_count(fields: int, bits: int, dtype: torch.dtype = torch.int32) -> int:
    return -(-fields * bits // (8 * dtype.itemsize))


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, as uint8. They follow one another from bit 0."""
    data, mask = words.clone(memory_format=torch.contiguous_format).view(torch.uint8), 2**bits - 1
    if 8 % bits == 0:
        fields = torch.stack([data >> shift & mask for shift in range(0, 8, bits)], -1)
        return fields.flatten(1)[:, :count]
    wide = F.pad(data, (0, 1)).short()
    pairs, starts = wide[:, :-1] | wide[:, 1:] << 8, torch.arange(count, device="cpu") * bits
    shifted: Tensor = pairs[:, starts // 8] >> (starts % 8).short()
    return shifted.bitwise_and(mask).to(torch.uint8)


class Grid(NamedTuple):
    """What a layer's settings and shapes say about it before any data is read."""

    rows: int
    cols: int
    bits: int
    group_size: int
    """At most `cols`. The last group may be smaller."""

    @property
    def groups(self) -> int:
        return -(-self.cols // self.group_size)

    @property
    def middle(self) -> int:
        """The zero point of symmetric quantization."""
        return 1 << self.bits - 1

    @property
    def fits_blocks(self) -> bool:
        return self.group_size % BLOCK_COLS == 0 or self.groups == 1

    def group_of_each_column(self) -> Tensor:
        return torch.arange(self.cols, device="cpu") // self.group_size


class Groups(NamedTuple):
    """weight[r, c] = (codes[r, c] - zeros[r, g]) * scales[r, g], where g = g_idx[c]"""

    grid: Grid
    codes: Tensor
    """uint8, as are the zero points."""
    scales: Tensor
    zeros: Tensor | None
    """None if they are all in the middle."""
    g_idx: Tensor | None = None
    """None if a group's columns are neighbours."""

    def check(self) -> None:
        if not (self.scales.float() * 2**self.grid.bits).isfinite().all():
            raise ValueError("its scales are not finite, or so large that its weights would not be")
        usual = self.grid.group_of_each_column()
        if self.g_idx is not None and not torch.equal(self.g_idx.long().sort().values, usual):
            raise ValueError(
                f"its g_idx does not put {self.grid.group_size} inputs in each group from 0 to "
                f"{self.grid.groups - 1}"
            )

    def group_of_each_column(self) -> Tensor:
        return self.grid.group_of_each_column() if self.g_idx is None else self.g_idx.long()

    def values(self) -> Tensor:
        """In float32."""
        groups = self.group_of_each_column()
        zeros = self.grid.middle if self.zeros is None else self.zeros[:, groups]
        return self.codes.float().sub_(zeros).mul_(self.scales[:, groups]).contiguous()

    def weight(self, transposed: bool) -> QuantizedWeight:
        """A float32 one. The groups have to fit the blocks."""
        order = None
        if self.g_idx is not None and (self.g_idx.diff() < 0).any():
            order = self.g_idx.argsort(stable=True)
        blocks = self._blocks(self.codes if order is None else self.codes.index_select(1, order))
        shape = tuple(self.codes.T.shape if transposed else self.codes.shape)
        weight = QuantizedWeight.of_packed(
            packing.pack(blocks), blocks.format.name, shape, torch.float32, transposed, host()
        )
        return weight if order is None else ReorderedWeight.of(weight, order)

    def _blocks(self, codes: Tensor) -> Blocks:
        """In the smallest format that holds them exactly."""
        middle, groups = self.grid.middle, self.grid.group_of_each_column()[::BLOCK_COLS]
        scales = self.scales[:, groups]
        zeros = torch.full_like(scales, middle) if self.zeros is None else self.zeros[:, groups]
        is_symmetric, zeros = bool((zeros == middle).all()), zeros.float()
        offsets: Tensor | None
        if self.grid.bits > 4:
            codes, name, offsets = codes - middle, "int8_f32_zero", zeros - middle
            if is_symmetric and scales.dtype != torch.float32:
                name, offsets = "int8_f16" if scales.dtype == torch.float16 else "int8", None
        elif is_symmetric and scales.dtype == torch.bfloat16:
            name, offsets = "int4", scales * -middle  # A power of two, so this is exact.
        else:
            name = "int4_f16_zero" if scales.dtype == torch.float16 else "int4_f32_zero"
            offsets = zeros
        format = FORMATS[name]
        offsets = None if offsets is None else offsets.to(format.factors)
        return Blocks(format, codes.view(torch.int8), scales.to(format.factors), offsets)
