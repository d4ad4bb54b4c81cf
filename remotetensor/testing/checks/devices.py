"""The cases that a device is checked on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from remotetensor.backend import Device, native
from remotetensor.dispatch.imitations import withdrawn
from remotetensor.testing.agreement import BIT_EXACT, EQUAL
from remotetensor.testing.checks import CASES, training
from remotetensor.testing.checks.case import ALL_DTYPES, NARROW_FLOATS, Case, DTypes


def _in_packs(rows: int, cols: int) -> Iterator[Case]:
    """Rows of whole 16-byte packs, which the other cases avoid."""
    case = partial(Case, variant=f"{rows} rows of {cols}")
    for name in ("sum", "amax", "argmax", "var", "softmax", "log_softmax", "cumsum"):
        call = partial(getattr(torch, name), dim=1)
        yield case(name, function=call, arguments=lambda r: [r(rows, cols)])
    yield case("sum", function=torch.sum, arguments=lambda r: (r(cols, 8 * rows), 0))
    yield case("add", function=torch.add, arguments=lambda r: (r(rows, cols), r(cols)))
    yield case("mul", function=torch.mul, arguments=lambda r: (r(rows, cols), r(rows, 1)))
    for name in ("layer_norm", "rms_norm"):
        call = getattr(F, name)
        yield case(name, function=call, arguments=lambda r: (r(rows, cols), [cols], r(cols)))


def _linear(rows: int, depth: int) -> Case:
    variant = f"{rows} rows of {depth}"
    return Case("linear", variant, F.linear, lambda r: (r(rows, depth), r(45, depth), r(45)))


def _with_numbers() -> Iterator[Case]:
    """Torch's GPU kernels round these otherwise than its CPU's."""
    case = partial(Case, arguments=lambda r: [r(40, 64)], tolerance=BIT_EXACT)
    for name in ("add", "sub", "mul", "div"):
        call = getattr(torch, name)
        yield case(name, "number last", lambda x, call=call: call(x, 0.3))
        yield case(name, "number first", lambda x, call=call: call(0.3, x))
        yield case(
            name,
            "0-d float32 last",
            call,
            arguments=lambda r: (r(40, 64), r(dtype=torch.float32)),
        )
    yield case("rsub", "inexact number", lambda x: 0.3 - x)
    yield case("ge", "inexact number", lambda x: x >= 1.3)
    yield case("clamp", "inexact numbers", lambda x: x.clamp(-0.3, 1.3), tolerance=EQUAL)


_CUDA_CASES = [
    *_with_numbers(),
    *(case for shape in [(40, 64), (3, 768), (2, 33_000)] for case in _in_packs(*shape)),
    *(_linear(rows, depth) for rows in (1, 3, 4) for depth in (37, 1032)),
]

# By kind, where it is not as the host: its dtypes, the operations whose common cases it declines,
# and cases for the paths that only its kernels have.
_KINDS: dict[str, tuple[DTypes, set[str], list[Case]]] = {
    "cuda": (NARROW_FLOATS, {"linear", "multi_head_attention_forward"}, _CUDA_CASES),
    "npu": (tuple(dtype for dtype in ALL_DTYPES if dtype != torch.float64), set(), []),
}


def cases_for(device: Device) -> list[Case]:
    dtypes, declined, own = _KINDS.get(device.kind, (ALL_DTYPES, set(), []))
    lacking = declined | withdrawn | {op for op in native.operations() if not device.supports(op)}
    lacking |= set() if device.is_host else training.OPERATIONS
    common = (case for case in CASES if case.operation not in lacking)
    narrowed = (
        replace(c, dtypes=tuple(d for d in c.dtypes if d in dtypes)) for c in (*common, *own)
    )
    return [case for case in narrowed if case.dtypes and case.casts_to in (None, *dtypes)]
