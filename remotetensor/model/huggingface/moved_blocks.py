"""Gives a weight that transformers fused or rearranged the very blocks of its quantized parts."""

import torch
from torch import Tensor

from remotetensor.backend import host
from remotetensor.model.huggingface import runs
from remotetensor.model.huggingface.deferred import Node, without_copies
from remotetensor.weights.quantized import packing
from remotetensor.weights.quantized.formats import FORMATS, Format
from remotetensor.weights.quantized.packing import BLOCK_COLS, FLOATS, Blocks, Rows
from remotetensor.weights.quantized.quantized_weight import QuantizedWeight
from remotetensor.weights.quantized.reordered import ReorderedWeight


def quantized_weight(node: Node) -> QuantizedWeight | None:
    """None if the node's values are not those of whole blocks."""
    blank, leaves = node.blank, list(dict.fromkeys(node.leaves()))
    if blank.dim() not in (2, 3) or blank.dtype not in FLOATS or not blank.numel():
        return None
    if not all(leaf.quantized for leaf in leaves):
        return None
    weights: list[QuantizedWeight] = [leaf.call() for leaf in leaves]
    if without_copies(node) is leaves[0]:
        return _as_dtype(weights[0], blank.dtype)
    if any(weight.matrix[2] % BLOCK_COLS for weight in weights):
        return None
    found = runs.trace(node, dict(zip(leaves, _numbered(weights), strict=True)), BLOCK_COLS)
    if found is None or found.axis < blank.dim() - 2:
        return None
    transposed = found.axis == blank.dim() - 2
    numbers = found.numbers.mT if transposed else found.numbers
    is_reordered = any(weight.order is not None for weight in weights)
    order = _order(weights, numbers) if is_reordered else None
    if is_reordered and order is None:
        return None
    format = _common_format(weights)
    fields = zip(*(_blocks_in_line(weights.pop(0), format) for _ in leaves), strict=True)
    moved = (None if parts[0] is None else torch.cat(parts)[numbers] for parts in fields)
    packed = packing.from_rows(Rows(*moved), format)  # type: ignore[arg-type]
    shape = tuple(blank.shape)
    weight = QuantizedWeight.of_packed(packed, format.name, shape, blank.dtype, transposed, host())
    return weight if order is None else ReorderedWeight.of(weight, order)


def _as_dtype(weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedWeight:
    return weight if weight.dtype == dtype else weight.to(dtype)  # type: ignore[return-value]


def _numbered(weights: list[QuantizedWeight]) -> list[runs.Runs]:
    """Their blocks, counted as `_blocks_in_line` lists them."""
    found, start = [], 0
    for weight in weights:
        end = start + weight.numel() // BLOCK_COLS
        numbers = torch.arange(start, end, device="cpu")
        numbers = numbers.view(*weight.shape[:-2], weight.matrix[1], -1)
        axis = weight.dim() - 1 - weight.transposed
        found.append(runs.Runs(numbers.mT if weight.transposed else numbers, axis))
        start = end
    return found


def _order(weights: list[QuantizedWeight], numbers: Tensor) -> Tensor | None:
    """Stored columns only mean something in whole rows, and a matrix has one order for all."""
    width = numbers.size(-1)
    if any(weight.matrix[2] != width * BLOCK_COLS for weight in weights):
        return None
    rows = numbers[..., 0] // width
    if (numbers != rows.unsqueeze(-1) * width + torch.arange(width, device="cpu")).any():
        return None
    usual = torch.arange(width * BLOCK_COLS, device="cpu")
    each = [
        (usual if x.order is None else x.order.cpu()).expand(x.shape[:-2].numel(), -1)
        for x in weights
    ]
    orders, kinds = torch.cat(each).unique(dim=0, return_inverse=True)
    heights = [x.matrix[1] for x, own in zip(weights, each, strict=True) for _ in own]
    kinds = kinds.repeat_interleave(torch.tensor(heights, device="cpu"))[rows]
    return orders[kinds[..., 0]] if (kinds == kinds[..., :1]).all() else None


def _common_format(weights: list[QuantizedWeight]) -> Format:
    formats = {FORMATS[weight.block_format] for weight in weights}
    if len(formats) == 1:
        return formats.pop()
    has_zero_points = all(format.offsets != "added" for format in formats)
    return FORMATS[f"int{max(format.bits for format in formats)}_f32{'_zero' * has_zero_points}"]


def _blocks_in_line(weight: QuantizedWeight, format: Format) -> list[Tensor | None]:
    """The codes, scales and offsets, with one dimension for all the blocks."""
    packed = weight.packed.detach().cpu()
    if weight.block_format != format.name:
        old = weight.blocks()
        offsets = old.added() if format.offsets == "added" else old.offsets
        scales = old.scales.float()
        offsets = torch.zeros_like(scales) if offsets is None else offsets.float()
        packed = packing.pack(Blocks(format, old.codes, scales, offsets), weight.shape[:-2])
    rows = packing.to_rows(packed, format, weight.matrix[1])
    return [None if x is None else x.flatten(0, weight.dim() - 1) for x in rows]
