"""The cases that a device is checked on."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from remotetensor.backend import Device, native
from remotetensor.dispatch.imitations import withdrawn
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


_CUDA_CASES = [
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
