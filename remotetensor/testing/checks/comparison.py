"""Makes one call on our kernels and in torch, and says how the results differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import remotetensor as rt
from remotetensor.backend import DeviceName


@dataclass(frozen=True)
class Tolerance:
    """How far a float result may be from torch's. Integers, NaNs and infinities never differ."""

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


def compare_with_torch(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    tolerance: Tolerance,
    device: DeviceName | None = None,
) -> str | None:
    """The first difference in values, dtype, shape or strides. A fallback counts as one.

    Where rounding is tolerated, an element may also agree with torch's result in float64, since
    torch's own rounding varies from one processor to the next.
    """
    expected = _results(function(*_map_tensors(copy_with_layout, arguments)))
    remote = _map_tensors(lambda x: remote_with_layout(x, device), arguments)
    try:
        with rt.strict(), rt.profile() as profile:
            result = function(*remote)
    except rt.FallbackError as error:
        return str(error)
    if not profile.native and result is not remote[0]:
        return "no kernel ran"

    actual = _results(result)
    if len(actual) != len(expected):
        return f"{len(actual)} results, where torch gives {len(expected)}"
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if (layout := _layout(ours)) != _layout(theirs):
            return f"{layout}, where torch gives {_layout(theirs)}"
        wrong = ~_agrees(ours, theirs, tolerance)
        if tolerance.roundings and wrong.any() and ours.is_floating_point():
            precise = _results(function(*_map_tensors(_in_float64, arguments)))[index]
            wrong &= ~_agrees(ours, precise.to(ours.dtype), tolerance)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements differ; "
                f"{list(at)} is {ours[at].item()}, where torch gives {theirs[at].item()}"
            )
    return None


def copy_with_layout(x: Tensor, copy: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
    """Copies all of the memory under `x`, so that gaps, overlaps and the offset stay."""
    memory = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    return copy(memory).as_strided(x.shape, x.stride(), x.storage_offset())


def remote_with_layout(x: Tensor, device: DeviceName | None = None) -> Tensor:
    return copy_with_layout(x, lambda memory: rt.RemoteTensor.from_torch(memory, device))


def _in_float64(x: Tensor) -> Tensor:
    return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _results(result: Any) -> list[Tensor]:
    """As plain tensors, so that our kernels never judge themselves."""
    items = result if isinstance(result, tuple) else [result]
    in_place = [x.as_plain() if isinstance(x, rt.RemoteTensor) else x for x in items]
    return [x.cpu() if isinstance(x, Tensor) else torch.tensor(x) for x in in_place]


def _layout(x: Tensor) -> str:
    # No address depends on the stride of a dimension of one element, or of an empty tensor.
    strides = [s if n > 1 and x.numel() else 0 for n, s in zip(x.shape, x.stride(), strict=True)]
    return f"{x.dtype} of shape {list(x.shape)} and strides {strides}"


def _agrees(ours: Tensor, theirs: Tensor, tolerance: Tolerance) -> Tensor:
    if not ours.is_floating_point() or ours.numel() == 0:
        return ours == theirs
    stored = torch.finfo(ours.dtype)
    computed = torch.finfo(torch.promote_types(ours.dtype, torch.float32))
    ours, theirs = ours.double(), theirs.double()
    agrees = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if tolerance.roundings:
        size = theirs.abs().nan_to_num(0, 0)
        floor = float(size.max()) if tolerance.floor is None else tolerance.floor
        allowed = tolerance.roundings * computed.eps * size.clamp(max(floor, computed.tiny))
        if stored.bits < computed.bits:
            allowed += 2 * stored.eps * size.clamp(stored.tiny)
        agrees |= (ours - theirs).abs() <= allowed
    if tolerance.signed_zeros:
        agrees &= (ours != 0) | (theirs != 0) | (ours.signbit() == theirs.signbit())
    return agrees
