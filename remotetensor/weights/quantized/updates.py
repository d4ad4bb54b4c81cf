"""Chooses how a quantized matrix holds the values that are written to it.

A new weight is rounded, as it would be by `accelerate`. An update is not: rounding would return
most of a small one to the old values. Tensors here are plain, on the host and [rows, cols].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.weights.quantized import packing
from remotetensor.weights.quantized.formats import FORMATS, Format
from remotetensor.weights.quantized.kernels import from_float, is_in_range
from remotetensor.weights.quantized.packing import Blocks, by_block
from remotetensor.weights.quantized.signature import is_signed_by
from remotetensor.weights.writes import Write

# Each block keeps its update to within this share.
_TOLERANCE = 0.05
# Values that are further from the old ones than this share of their size may be another weight.
_UNRELATED = 0.25
# Enough for the statistics of `_shows_the_grid` to be within 0.01.
_SAMPLED_WEIGHTS = 1 << 18
# How many steps past the end of its codes a fit may leave a weight, by the codes' bits.
_OVERHANG = {4: 2.0, 8: 0.5}
# bfloat16's largest relative error, in an offset or in a checkpoint.
_NARROWING = 2**-8
# A fit puts its heaviest columns right on their codes. They are at most this share of them.
_PINNED = 0.1


def requantize(old: Blocks, values: Tensor, write: Write) -> Blocks | None:
    """The values in the old format, or in another one. None if they need floats."""
    if not is_in_range(values):
        return None
    before = old.values(values.dtype)
    if torch.equal(values, before) or (write is Write.LOAD and _is_a_narrow_copy(values, before)):
        return old
    # Blocks that their old scales still serve keep them, so no rounding builds up there.
    recoded = old._replace(codes=old.codes.where(values == before, old.nearest_codes(values)))
    exact = ~by_block(recoded.values(values.dtype) != values).any(2)
    if exact.all():
        return recoded
    # It may have been fitted to its inputs, which rounding its original again would undo.
    if write is not Write.UPDATE and (is_signed_by(old, values) or _is_rounding_of(old, values)):
        return old
    rounded = _with_exact_blocks(_fit(values, old.format.family), recoded, exact, values)
    if _is_new_weight(old, before, values, rounded, write):
        return rounded
    if _keeps_update(before, values, rounded):
        return rounded
    if old.format.bits == 4 and _keeps_update(before, values, finer := _fit(values, "int8")):
        return finer
    return None


def _is_a_narrow_copy(values: Tensor, before: Tensor) -> bool:
    """As in a checkpoint of the same weights that was saved in 16 bits."""
    return any(
        torch.equal(values[0], before[0].to(dtype).to(values.dtype))
        and torch.equal(values, before.to(dtype).to(values.dtype))
        for dtype in (torch.bfloat16, torch.float16)
    )


def _fit(values: Tensor, format: str, moments: Tensor | None = None) -> Blocks:
    packed = from_float(values, format, "the written value", moments).detach()
    return packing.unpack(packed, FORMATS[format], *values.shape)


def _with_exact_blocks(rounded: Blocks, recoded: Blocks, exact: Tensor, values: Tensor) -> Blocks:
    if not exact.any():
        return rounded
    if rounded.format == recoded.format:
        return recoded.where(exact, rounded)
    if not by_block(rounded.values(values.dtype) != values)[exact].any():
        return rounded
    has_zero_points = recoded.format.offsets == "zero_points"
    format = FORMATS[f"{recoded.format.family}_f32{'_zero' * has_zero_points}"]
    return _in_float32(recoded, format).where(exact, _in_float32(rounded, format))


def _in_float32(matrix: Blocks, format: Format) -> Blocks:
    """Exactly, unless offsets become zero points."""
    scales = matrix.scales.float()
    offsets = torch.zeros_like(scales) if matrix.offsets is None else matrix.offsets.float()
    if format.offsets == "zero_points" != matrix.format.offsets:
        scales = scales.where(scales != 0, 1)  # Such a block's codes are 0.
        offsets = -offsets / scales
    return Blocks(format, matrix.codes, scales, offsets)


def _keeps_update(before: Tensor, values: Tensor, rounded: Blocks) -> bool:
    """And leaves what was not written exactly as it was."""
    change = values.float() - before
    error = values.float() - rounded.values(values.dtype)
    if error[change == 0].any():
        return False
    errors, changes = (by_block(x).abs().sum(2) for x in (error, change))
    return bool((errors <= _TOLERANCE * changes).all())


def _is_new_weight(
    old: Blocks, before: Tensor, values: Tensor, rounded: Blocks, write: Write
) -> bool:
    if write is Write.UPDATE:
        return False
    # Outside a checkpoint, the only nearby values that owe nothing to the old are their original.
    may_be_new = write is Write.LOAD or torch.equal(rounded.codes, old.codes)
    if may_be_new and not _shows_the_grid(old, values):
        return True
    return _is_unrelated(before.float(), values.float())


def _is_unrelated(before: Tensor, values: Tensor) -> bool:
    """Far from the old values in every row, and not correlated with them as a large update is."""
    margin = (values - before).abs() - _UNRELATED * values.abs()
    if not ((margin.sum(1) >= 0).all() and (margin >= 0).sum() > margin.numel() / 2):
        return False
    old, new = ((x - x.mean()).flatten() for x in (before, values))
    correlation = F.cosine_similarity(old, new, dim=0)
    return bool(correlation.abs() < _TOLERANCE + 4 / math.sqrt(values.numel()))


def _is_rounding_of(old: Blocks, values: Tensor) -> bool:
    """Whether every value has its nearest code, and they fill the gaps between codes evenly."""
    moved = old.steps(values) - old.codes
    lowest, highest = old.format.codes
    is_past_the_end = torch.where(moved > 0, old.codes == highest, old.codes == lowest)
    steps = torch.where(is_past_the_end, _OVERHANG[old.format.bits], 0.5)
    error = (values - old.values(torch.float32)).abs_() - _NARROWING * values.abs()
    if (by_block(error) > by_block(steps) * old.scales.abs().unsqueeze(2)).any():
        return False
    return not _shows_the_grid(old, values)


def _shows_the_grid(old: Blocks, values: Tensor) -> bool:
    """Whether the values were computed from the old ones, going by where they lie between codes.

    Those of an ordinary checkpoint lie anywhere, but for the original itself, to which the scales
    were fitted. A jittered copy with scales of its own shows how well such a fit does.
    """
    rows = slice(None, None, math.ceil(values.numel() / _SAMPLED_WEIGHTS))
    old, values = old.rows(rows), values[rows]
    kept = (values == old.values(values.dtype)) & (values != 0)
    if kept.sum() > 0.9 * values.count_nonzero():  # As after pruning.
        return True
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    jittered = (values * (1 - noise / 3)).to(values.dtype)
    # No moments bring the weights nearer to their codes than equal ones do.
    moments = torch.ones_like(noise[0]) if _was_searched_for(old) else None
    fitted = _fit(jittered, old.format.family, moments)
    moved, typical = old.steps(values) - old.codes, fitted.steps(jittered) - fitted.codes
    if moved.abs().mean() < typical.abs().mean() / 3:
        return True

    def wave(steps: Tensor, harmonic: int) -> float:
        return float((2 * math.pi * harmonic * steps).cos().mean())

    chance = 0.01 + 4 / math.sqrt(values.numel())
    # The fit's advantage fades quickly as values leave their codes.
    fading = float((old.nearest_codes(values) == old.codes).float().mean(1).pow(3).mean())
    return not (
        -chance <= wave(moved, 1) <= wave(typical, 1) * fading + chance
        and abs(wave(moved, 2)) <= abs(wave(typical, 2)) + chance + _PINNED * fading
    )


def _was_searched_for(old: Blocks) -> bool:
    """Without moments, int8 has no search: each block's largest weight gets the code 127."""
    largest = by_block(old.codes).abs().amax(2)
    return old.format.bits == 4 or bool(((largest > 0) & (largest < 127)).any())
