"""How far a result is from torch's: element by element for a kernel, and in norm for a model."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass

import torch
from torch import Tensor

from remotetensor.backend import Device
from remotetensor.core.tensor import RemoteTensor

# Relative errors that sound models stay within, by the dtype or the format of their weights.
FLOAT32_TOLERANCE = 1e-4
_COARSER_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1, "int8": 1e-1, "int4": 5e-1}


@dataclass(frozen=True)
class Tolerance:
    """How far a float element may be from torch's. Integers, NaNs and infinities never differ."""

    roundings: float = 0
    """In epsilons of the arithmetic. The half types compute in float32, and round once more."""
    floor: float | None = 0
    """Smaller elements may be off by as much as one of this size. None is the largest element."""
    signed_zeros: bool = False


BIT_EXACT = Tolerance(signed_zeros=True)
# Which of two zeros is the larger depends, in torch, on where in a vector they stand.
EQUAL = Tolerance()
ROUNDED = Tolerance(6, signed_zeros=True)
# For formulas that subtract terms of about 1.
CANCELLING = Tolerance(16, floor=1)
SUMMED = Tolerance(32, floor=None)


def model_tolerance(device: Device, precisions: Collection[object] = ()) -> float:
    """The relative error allowed to a model with these dtypes and quantized formats."""
    precisions = (device.matmul_dtype(), *precisions)
    return max(_COARSER_TOLERANCES.get(p, FLOAT32_TOLERANCE) for p in precisions)


def plain_tensors(result: object) -> Iterator[Tensor]:
    """The tensors in a nested result, as plain ones, so that our kernels never judge themselves."""
    if isinstance(result, Tensor):
        yield (result.as_plain() if isinstance(result, RemoteTensor) else result).detach()
    elif isinstance(result, int | float):
        yield torch.tensor(result)
    elif isinstance(result, Mapping | list | tuple):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from plain_tensors(item)
    elif is_dataclass(result):
        yield from plain_tensors([getattr(result, field.name, None) for field in fields(result)])


def mismatches(ours: Tensor, theirs: Tensor, tolerance: Tolerance = EQUAL) -> Tensor:
    """Which elements are further apart than the tolerance."""
    agrees = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if tolerance.roundings and ours.is_floating_point() and ours.numel():
        stored = torch.finfo(ours.dtype)
        computed = torch.finfo(torch.promote_types(ours.dtype, torch.float32))
        size = theirs.double().abs().nan_to_num(0, 0)
        floor = float(size.max()) if tolerance.floor is None else tolerance.floor
        allowed = tolerance.roundings * computed.eps * size.clamp(max(floor, computed.tiny))
        if stored.bits < computed.bits:
            allowed += 2 * stored.eps * size.clamp(stored.tiny)
        agrees |= (ours.double() - theirs.double()).abs() <= allowed
    if tolerance.signed_zeros and ours.is_floating_point():
        agrees &= (ours != 0) | (theirs != 0) | (ours.signbit() == theirs.signbit())
    return ~agrees


def relative_error(actual: object, expected: object, *, exact_integers: bool = True) -> float:
    """The norm of the difference over the norm of `expected`, for the worst tensor in a result.

    Shapes, infinities and NaNs must match exactly, or the error is infinite. So must integers,
    unless `exact_integers` is off: their error is then the share of them that differ.
    """

    def error(ours: Tensor, theirs: Tensor) -> float:
        if ours.shape != theirs.shape:
            return math.inf
        ours = ours.to(theirs.device)
        if ours.is_complex() and theirs.is_complex():
            ours, theirs = (torch.view_as_real(x.resolve_conj()) for x in (ours, theirs))
        if theirs.is_floating_point():
            ours, theirs = ours.double(), theirs.double()
        if not (wrong := mismatches(ours, theirs)).any():
            return 0.0
        if not theirs.is_floating_point():
            return math.inf if exact_integers else int(wrong.sum()) / wrong.numel()
        ratio = float((ours - theirs)[wrong].norm() / theirs.nan_to_num(0, 0, 0).norm())
        return math.inf if math.isnan(ratio) else ratio

    ours, theirs = list(plain_tensors(actual)), list(plain_tensors(expected))
    return max(map(error, ours, theirs)) if len(ours) == len(theirs) else math.inf


def first_difference(
    actual: object, expected: object, tolerance: Tolerance, in_float64: Callable[[], object]
) -> str | None:
    """In values, dtype, shape or strides.

    Where rounding is tolerated, an element may also agree with torch's result in float64, since
    torch's own rounding varies from one processor to the next.
    """
    actuals, expecteds = ([x.cpu() for x in plain_tensors(side)] for side in (actual, expected))
    if len(actuals) != len(expecteds):
        return f"{len(actuals)} results, where torch gives {len(expecteds)}"
    for index, (ours, theirs) in enumerate(zip(actuals, expecteds, strict=True)):
        if (layout := _layout(ours)) != _layout(theirs):
            return f"{layout}, where torch gives {_layout(theirs)}"
        wrong = mismatches(ours, theirs, tolerance)
        if tolerance.roundings and wrong.any() and ours.is_floating_point():
            precise = list(plain_tensors(in_float64()))[index]
            wrong &= mismatches(ours, precise.to(ours), tolerance)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements differ; "
                f"{list(at)} is {ours[at].item()}, where torch gives {theirs[at].item()}"
            )
    return None


def _layout(x: Tensor) -> str:
    # No address depends on the stride of a dimension of one element, or of an empty tensor.
    strides = [s if n > 1 and x.numel() else 0 for n, s in zip(x.shape, x.stride(), strict=True)]
    return f"{x.dtype} of shape {list(x.shape)} and strides {strides}"
