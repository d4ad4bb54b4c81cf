"""Reductions, scans and normalizations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.testing.agreement import EQUAL, SUMMED, Tolerance
from remotetensor.testing.checks.case import (
    ALL_DTYPES,
    BOOL,
    FLOATS,
    INTEGERS,
    NUMBERS,
    NUMBERS_AND_BOOL,
    Case,
    DTypes,
    Random,
)

# Whether vectors run along the dimension or across it: a shape, and the dimension.
_DIRECTIONS = {
    "along rows": ((5, 131), 1),
    "along short rows": ((70, 3), 1),
    "across columns": ((2, 70, 37), 1),
    "along long rows": ((2, 4200), 1),
    "across many columns": ((3, 1100), 0),
}

_Values = Callable[..., Tensor]
# Every factor rounds.
_MULTIPLIED = Tolerance(256)


def _near_one(random: Random, *shape: int) -> Tensor:
    """Products of these stay in range."""
    if random.dtype.is_floating_point:
        return random(*shape, low=0.97, high=1.03)
    return random(*shape, low=0.51, high=1.6)


def _mostly(truth: bool, random: Random, *shape: int) -> Tensor:
    """About half of the rows have an exception."""
    exceptions = random.indices(*shape, below=shape[1]) == 0
    return (exceptions != truth).to(random.dtype)


def _directed(
    name: str,
    dtypes: DTypes,
    tolerance: Tolerance = SUMMED,
    values: _Values = Random.__call__,
    function: Callable[..., Any] | None = None,
) -> Iterator[Case]:
    def case(variant: str, shape: tuple[int, ...], dim: int) -> Case:
        call = partial(function or getattr(torch, name), dim=dim)
        return Case(name, variant, call, lambda r: [values(r, *shape)], dtypes, tolerance)

    return (case(variant, *direction) for variant, direction in _DIRECTIONS.items())


def _batch_norm(x: Tensor, random: Random) -> list[Tensor]:
    channels = x.size(1)
    return [x, random(channels), random(channels, low=0.5), random(channels), random(channels)]


_ORDERS = [0, 1, 2, 3, float("inf"), -float("inf")]
_TO_FLOAT32: dict[str, Any] = {"dtype": torch.float32}

# fmt: off
FAMILIES = {
    "Reductions": [
        *_directed("sum", ALL_DTYPES),
        Case("sum", "in segments", torch.sum, lambda r: [r(300_001, low=0, high=0.2)]),
        Case("sum", "two dims, strided", torch.sum, lambda r: (r(6, 9, 70)[..., ::2], (0, 2), True), NUMBERS),
        *_directed("mean", FLOATS),
        Case("mean", "to float32", partial(torch.mean, **_TO_FLOAT32), lambda r: (r(5, 131), 1), NUMBERS_AND_BOOL),
        *_directed("prod", NUMBERS_AND_BOOL, _MULTIPLIED, _near_one),
        *_directed("min", NUMBERS_AND_BOOL, EQUAL),
        *_directed("max", NUMBERS_AND_BOOL, EQUAL),
        Case("min", "of all", torch.min, lambda r: [r(9, 70)], NUMBERS_AND_BOOL, EQUAL),
        Case("max", "of all", torch.max, lambda r: [r(9, 70)], NUMBERS_AND_BOOL, EQUAL),
        Case("min", "of two", torch.min, lambda r: (r(70), r(70)), NUMBERS_AND_BOOL, EQUAL),
        Case("max", "of two", torch.max, lambda r: (r(70), r(70)), NUMBERS_AND_BOOL, EQUAL),
        *_directed("amin", NUMBERS_AND_BOOL, EQUAL),
        *_directed("amax", NUMBERS_AND_BOOL, EQUAL),
        *_directed("argmin", NUMBERS),
        *_directed("argmax", NUMBERS),
        Case("argmax", "of all, transposed", torch.argmax, lambda r: [r(40, 70).T], NUMBERS),
        *_directed("all", NUMBERS_AND_BOOL, values=partial(_mostly, True)),
        *_directed("any", NUMBERS_AND_BOOL, values=partial(_mostly, False)),
        *_directed("var", FLOATS),
        *_directed("std", FLOATS),
        *_directed("norm", FLOATS),
        *(Case("vector_norm", f"order {n}", partial(torch.linalg.vector_norm, ord=n, dim=1), lambda r: [r(5, 131)]) for n in _ORDERS),
        Case("linalg_norm", "rows", torch.linalg.norm, lambda r: (r(5, 131), 1, 1)),
        Case("linalg_norm", "Frobenius", torch.linalg.norm, lambda r: (r(5, 131), "fro")),
        Case("dist", "broadcast", torch.dist, lambda r: (r(5, 131), r(131))),
        *_directed("cumsum", NUMBERS_AND_BOOL),
        *_directed("cumprod", NUMBERS_AND_BOOL, _MULTIPLIED, _near_one),
    ],
    "Normalization": [
        *_directed("softmax", FLOATS),
        *_directed("log_softmax", FLOATS),
        Case("softmax", "to float32", partial(F.softmax, **_TO_FLOAT32), lambda r: (r(5, 131), 1), NUMBERS_AND_BOOL),
        Case("log_softmax", "to float32", partial(F.log_softmax, **_TO_FLOAT32), lambda r: (r(5, 131), 1), INTEGERS + BOOL),
        Case("layer_norm", "weight and bias", F.layer_norm, lambda r: (r(5, 131), [131], r(131), r(131))),
        Case("layer_norm", "weight", F.layer_norm, lambda r: (r(5, 131), [131], r(131))),
        Case("layer_norm", "bias", F.layer_norm, lambda r: (r(5, 131), [131], None, r(131))),
        Case("layer_norm", "two long dims", F.layer_norm, lambda r: (r(3, 50, 70), [50, 70])),
        Case("rms_norm", "weight", F.rms_norm, lambda r: (r(5, 131), [131], r(131), 1e-6)),
        Case("rms_norm", "transposed", F.rms_norm, lambda r: (r(131, 5).T, [131], None, 1e-6)),
        Case("group_norm", "planar", F.group_norm, lambda r: (r(2, 12, 5, 7), 3, r(12), r(12))),
        Case("group_norm", "channels last", F.group_norm, lambda r: (r.channels_last(2, 12, 5, 7), 3)),
        Case("batch_norm", "planar", F.batch_norm, lambda r: _batch_norm(r(2, 19, 5, 7), r)),
        Case("batch_norm", "channels last", F.batch_norm, lambda r: _batch_norm(r.channels_last(2, 19, 5, 7), r)),
        *_directed("normalize", FLOATS, function=F.normalize),
    ],
}
