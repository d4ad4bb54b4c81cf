"""Matmuls.

All stay under 2^24 multiply-adds, past which bfloat16 goes to torch on some processors.
"""

from functools import partial

import torch
import torch.nn.functional as F

from remotetensor.testing.agreement import BIT_EXACT, Tolerance
from remotetensor.testing.checks.case import NUMBERS_AND_BOOL, Case

_SCALED = {"beta": 0.5, "alpha": -2}
# Sums of thousands of terms.
_DEEP = Tolerance(128, floor=None)


def _linear(variant: str, rows: int, depth: int, cols: int) -> list[Case]:
    """With the weight as torch stores it, and transposed."""
    linear = partial(Case, "linear", function=F.linear, tolerance=_DEEP)
    return [
        linear(variant, arguments=lambda r: (r(rows, depth), r(cols, depth), r(cols))),
        linear(
            f"{variant}, transposed weight",
            arguments=lambda r: (r(rows, depth), r(depth, cols).T, r(cols)),
        ),
    ]


# fmt: off
FAMILIES = {
    "Matmuls": [
        *_linear("one row", 1, 131, 67),
        *_linear("two rows", 2, 131, 67),
        *_linear("three rows", 3, 131, 67),
        *_linear("four rows, threads", 4, 700, 530),
        *_linear("few columns", 67, 131, 3),
        *_linear("whole tiles", 192, 64, 192),
        *_linear("partial tiles", 29, 37, 45),
        *_linear("stray columns", 65, 131, 130),
        *_linear("many rows", 450, 40, 70),
        *_linear("many columns", 530, 9, 600),
        *_linear("split depth", 13, 2100, 66),
        *_linear("sliced depth", 5, 17_000, 6),
        Case("linear", "batched, no bias", F.linear, lambda r: (r(2, 9, 37), r(45, 37))),
        Case("linear", "a vector of weights", F.linear, lambda r: (r(2, 9, 37), r(37))),
        Case("matmul", "broadcast", torch.matmul, lambda r: (r(2, 1, 9, 37), r(3, 37, 21))),
        Case("matmul", "shared left", torch.matmul, lambda r: (r(1, 9, 37), r(3, 21, 37).mT)),
        Case("matmul", "vector by batch", torch.matmul, lambda r: (r(37), r(3, 37, 21))),
        Case("matmul", "batch by vector", torch.matmul, lambda r: (r(3, 21, 37), r(37))),
        Case("mm", "both transposed", torch.mm, lambda r: (r(37, 59).T, r(45, 37).T)),
        Case("mm", "transposed left", torch.mm, lambda r: (r(37, 59).T, r(37, 45))),
        Case("mm", "stepped", torch.mm, lambda r: (r(9, 74)[:, ::2], r(37, 42)[:, ::2])),
        Case("mm", "depth of one", torch.mm, lambda r: (r(9, 1), r(1, 21))),
        Case("mm", "no depth", torch.mm, lambda r: (r(9, 0), r(0, 21))),
        Case("bmm", "tiles", torch.bmm, lambda r: (r(3, 9, 37), r(3, 37, 21))),
        Case("bmm", "few rows", torch.bmm, lambda r: (r(3, 2, 37), r(3, 37, 21))),
        Case("bmm", "sliced depth", torch.bmm, lambda r: (r(2, 3, 17_000), r(2, 17_000, 5)), tolerance=_DEEP),
        Case("mv", "rows", torch.mv, lambda r: (r(67, 131), r(131))),
        Case("mv", "columns", torch.mv, lambda r: (r(131, 67).T, r(131))),
        Case("dot", "short", torch.dot, lambda r: (r(131, low=0), r(131, low=0))),
        Case("dot", "sliced", torch.dot, lambda r: (r(20_000, low=0), r(20_000, low=0, high=1))),
        Case("outer", "dense", torch.outer, lambda r: (r(9), r(37)), NUMBERS_AND_BOOL, BIT_EXACT),
        Case("addmm", "bias", torch.addmm, lambda r: (r(21), r(9, 37), r(37, 21))),
        Case("addmm", "scaled", partial(torch.addmm, **_SCALED), lambda r: (r(9, 21), r(9, 37), r(37, 21))),
        Case("addmv", "scaled", partial(torch.addmv, **_SCALED), lambda r: (r(9), r(9, 37), r(37))),
        Case("addr", "scaled", partial(torch.addr, **_SCALED), lambda r: (r(9, 37), r(9), r(37))),
        Case("baddbmm", "scaled", partial(torch.baddbmm, **_SCALED), lambda r: (r(9, 1), r(3, 9, 37), r(3, 37, 21))),
        Case("addbmm", "scaled", partial(torch.addbmm, **_SCALED), lambda r: (r(9, 21), r(3, 9, 37), r(3, 37, 21))),
    ],
}
