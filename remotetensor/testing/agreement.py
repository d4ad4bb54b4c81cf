"""How far one result is from another."""

import math
from collections.abc import Iterator, Mapping

import torch

from remotetensor import npu
from remotetensor.core.tensor import RemoteTensor

FLOAT32_TOLERANCE = 1e-4
HALF_TOLERANCE = 2e-2


def float32_tolerance(device: str | None) -> float:
    """The relative error allowed to a float32 model, whose products an NPU may round."""
    rounds = str(device).startswith("npu") and npu.settings().precision == "float16"
    return HALF_TOLERANCE if rounds else FLOAT32_TOLERANCE


def plain_tensors(result: object) -> Iterator[torch.Tensor]:
    """The tensors in a nested result, as plain ones, so that our kernels never judge themselves."""
    if isinstance(result, RemoteTensor):
        yield result.as_plain().detach()
    elif isinstance(result, torch.Tensor):
        yield result.detach()
    elif isinstance(result, int | float):
        yield torch.tensor(result)
    elif isinstance(result, Mapping):
        yield from plain_tensors(list(result.values()))
    elif isinstance(result, list | tuple):
        for item in result:
            yield from plain_tensors(item)


def relative_error(actual: object, expected: object) -> float:
    """The norm of the difference over the norm of `expected`, for the worst tensor in a result.

    Shapes, integers, infinities and NaNs must match exactly, or the error is infinite.
    """
    actuals, expecteds = list(plain_tensors(actual)), list(plain_tensors(expected))
    if len(actuals) != len(expecteds):
        return math.inf
    return max(map(tensor_error, actuals, expecteds))


def tensor_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if actual.is_complex() and expected.is_complex():
        actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual, expected = actual.double(), expected.double()
    equal = torch.isclose(actual, expected, rtol=0, atol=0, equal_nan=True)
    if equal.all():
        return 0.0
    difference = (actual - expected).masked_fill(equal, 0).norm()
    error = float(difference / expected.nan_to_num(0, 0, 0).norm())
    return math.inf if math.isnan(error) else error
