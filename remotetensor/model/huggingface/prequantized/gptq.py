"""GPTQ, as AutoGPTQ, GPTQModel and optimum write it.

`qweight` is [words, outputs], with the inputs packed into words. `scales` is [groups, outputs], and
so is `qzeros` but for its outputs being packed. `g_idx` has each input's group.
"""

import re

import torch
from torch import Tensor

from remotetensor.model.huggingface.deferred import evaluate
from remotetensor.model.huggingface.prequantized.groups import Grid, Groups, unpack, word_count
from remotetensor.model.huggingface.prequantized.layers import Checkpoint, Layer
from remotetensor.model.huggingface.prequantized.settings import (
    Settings,
    group_size_in,
    layout_in,
    one_of,
    setting,
    variants_in,
    within,
)
from remotetensor.weights.quantized.packing import FLOATS

_WORDS = (torch.int32, torch.int8, torch.int16, torch.int64)


def convert(checkpoint: Checkpoint, settings: Settings) -> None:
    reader = _Reader(settings)
    for layer in checkpoint.layers("qweight", "qzeros"):
        reader.convert(layer)
        layer.drop_unused_bias()


class _Reader:
    def __init__(self, settings: Settings) -> None:
        layout = layout_in(settings, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
        self.is_version_1, variants = layout == "gptq", variants_in(settings)
        widths = ((one_of(x, "bits", (2, 3, 4, 8)), group_size_in(x, -1)) for x in variants)
        self.widths = list(dict.fromkeys(widths))
        self.is_symmetric = all(setting(x, "sym", bool, False) for x in variants)
        self.is_reordered = all(setting(x, "desc_act", bool, False) for x in variants)
        writers = str(setting(settings, "meta", dict, {}).get("quantizer"))
        found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", writers)
        self.gptqmodel = tuple(map(int, found.groups())) if found else None

    def convert(self, layer: Layer) -> None:
        qweight = layer.take("qweight", _WORDS, 2)
        qzeros, scales = layer.take("qzeros", [qweight.dtype], 2), layer.take("scales", FLOATS, 2)
        g_idx = layer.take("g_idx", _WORDS, 1) if layer.has("g_idx") else None
        (words, rows), word = qweight.shape, qweight.dtype

        def grid_with(bits: int, group_size: int) -> Grid:
            cols = words * word.itemsize * 8 // bits if g_idx is None else len(g_idx)
            return Grid(rows, cols, bits, within(group_size, cols))

        def shapes(grid: Grid) -> dict[str, tuple[int, ...]]:
            return {
                "qweight": (word_count(grid.cols, grid.bits, word), rows),
                "qzeros": (grid.groups, word_count(rows, grid.bits, word)),
                "scales": (grid.groups, rows),
            }

        grids = [grid_with(*width) for width in self.widths]
        grid = layer.grid_for(grids, shapes, qweight=qweight, qzeros=qzeros, scales=scales)
        if g_idx is None and self.is_reordered and grid.groups > 1:
            raise layer.error("its g_idx is missing, and `desc_act` says that it needs one")
        if grid.bits == 3 and word != torch.int32:
            raise layer.error(f"3 bits are supported in words of torch.int32, not {word}")
        if self._has_unsure_zeros(grid) and not self.is_symmetric:
            raise layer.error(
                f"GPTQModel before 7.7 may have shifted its {grid.bits}-bit zero points by the "
                "wrong amount. Load it with the version that wrote it, and save it as gptq_v2"
            )

        def read() -> Groups:
            codes = unpack(evaluate(qweight).T, grid.bits, grid.cols)
            zeros = None if self._has_unsure_zeros(grid) else self._zeros(evaluate(qzeros), grid)
            order = None if g_idx is None else evaluate(g_idx)
            return Groups(grid, codes, evaluate(scales).T, zeros, order)

        layer.set_weight(grid, read, layer.is_transposed)

    def _has_unsure_zeros(self, grid: Grid) -> bool:
        """GPTQModel used a wrong constant for 3 bits, and the model's own for every layer."""
        if not self.is_version_1 or self.gptqmodel is None:
            return False
        is_override = grid.bits != self.widths[0][0]
        return self.gptqmodel < ((7, 7) if is_override else (7, 0) if grid.bits == 3 else (0, 0))

    def _zeros(self, words: Tensor, grid: Grid) -> Tensor:
        """Version 1 stores them less one, so a zero point of 0 has wrapped around."""
        bits = grid.bits
        if self.is_version_1 and self.gptqmodel and bits != 3:
            # It subtracts from whole words, so that a 0 borrows from the next field.
            ones = sum(1 << shift for shift in range(0, 8 * words.element_size(), bits))
            zeros = unpack(words + ones, bits, grid.rows)
        else:
            zeros = (unpack(words, bits, grid.rows) + int(self.is_version_1)) & (2**bits - 1)
        if self.is_symmetric and (zeros == grid.middle + (1 if self.is_version_1 else -1)).all():
            declared, other = ("gptq", "gptq_v2") if self.is_version_1 else ("gptq_v2", "gptq")
            raise ValueError(f"its zero points are in the format {other}, not in {declared}")
        return zeros.T
