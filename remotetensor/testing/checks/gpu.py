"""The cases that have CUDA kernels, and more for the paths that only those kernels have."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from remotetensor.backend import native
from remotetensor.testing.checks.case import Case

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _in_packs(rows: int, cols: int) -> Iterator[Case]:
    """Rows of whole 16-byte packs, which the other cases avoid."""
    case = partial(Case, variant=f"{rows} rows of {cols}", dtypes=FLOATS)
    for name in ("sum", "amax", "argmax", "var", "softmax", "log_softmax", "cumsum"):
        call = partial(getattr(torch, name), dim=1)
        yield case(name, function=call, arguments=lambda r: [r(rows, cols)])
    yield case("sum", function=torch.sum, arguments=lambda r: (r(cols, 8 * rows), 0))
    yield case("add", function=torch.add, arguments=lambda r: (r(rows, cols), r(cols)))
    yield case("mul", function=torch.mul, arguments=lambda r: (r(rows, cols), r(rows, 1)))
    for name in ("layer_norm", "rms_norm"):
        yield case(
            name, function=getattr(F, name), arguments=lambda r: (r(rows, cols), [cols], r(cols))
        )


def _linear(rows: int, depth: int) -> Case:
    variant = f"{rows} rows of {depth}"
    return Case(
        "linear", variant, F.linear, lambda r: (r(rows, depth), r(45, depth), r(45)), FLOATS
    )


def gpu_cases(cases: Sequence[Case]) -> list[Case]:
    narrowed = (
        replace(case, dtypes=tuple(dtype for dtype in case.dtypes if dtype in FLOATS))
        for case in cases
        if native.supports("cuda", case.operation) is None and case.operation != "linear"
    )
    return [
        *(case for case in narrowed if case.dtypes),
        *(case for shape in [(40, 64), (3, 768), (2, 33_000)] for case in _in_packs(*shape)),
        *(_linear(rows, depth) for rows in (1, 3, 4) for depth in (37, 1032)),
    ]
