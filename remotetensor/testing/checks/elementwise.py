"""Elementwise operations. Each is one row, which stands for a case in every layout."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.testing.agreement import BIT_EXACT, CANCELLING, EQUAL, ROUNDED, Tolerance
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


@dataclass(frozen=True)
class Domain:
    """The ordinary values of one operand."""

    low: float
    high: float
    dtype: torch.dtype | None = None
    nonzero: bool = False

    def sample(self, random: Random, *shape: int) -> Tensor:
        values = random(*shape, low=self.low, high=self.high, dtype=self.dtype)
        return values.masked_fill(values == 0, 1) if self.nonzero else values


ANY = Domain(-8, 8)
DIVISOR = Domain(-8, 8, nonzero=True)
POSITIVE = Domain(0, 30)
UNIT = Domain(-1, 1)
MASK = Domain(0, 1, torch.bool)
SHIFT = Domain(-2, 70)
ONE, TWO, THREE = [ANY], [ANY, ANY], [ANY, ANY, ANY]


@dataclass(frozen=True)
class Row:
    name: str
    domains: Sequence[Domain] = (ANY,)
    dtypes: DTypes = NUMBERS_AND_BOOL
    tolerance: Tolerance = ROUNDED
    call: Callable[..., Any] | None = None
    """By default, the function of this name in `torch` or `torch.nn.functional`."""
    form: str = ""
    """Tells apart the rows of one operation."""

    @property
    def function(self) -> Callable[..., Any]:
        return self.call or getattr(torch, self.name, None) or getattr(F, self.name)


# A row reads best on one line.
# ruff: noqa: E501
# fmt: off
ROWS = {
    "Arithmetic": [
        Row("add", TWO, NUMBERS_AND_BOOL, BIT_EXACT),
        Row("add", TWO, NUMBERS, CANCELLING, partial(torch.add, alpha=2), "alpha"),
        Row("add", ONE, NUMBERS_AND_BOOL, BIT_EXACT, lambda x: x + 0.3, "number"),
        Row("sub", TWO, NUMBERS, BIT_EXACT),
        Row("rsub", ONE, NUMBERS, BIT_EXACT, lambda x: 3 - x),
        Row("mul", TWO, NUMBERS_AND_BOOL, BIT_EXACT),
        Row("mul", ONE, NUMBERS_AND_BOOL, BIT_EXACT, lambda x: 0.3 * x, "number"),
        Row("div", TWO, tolerance=BIT_EXACT),
        Row("div", [ANY, DIVISOR], NUMBERS, ROUNDED, partial(torch.div, rounding_mode="trunc"), "trunc"),
        Row("rdiv", ONE, NUMBERS_AND_BOOL, BIT_EXACT, lambda x: 3 / x),
        Row("floor_divide", [ANY, DIVISOR], NUMBERS),
        Row("fmod", [ANY, DIVISOR], NUMBERS),
        Row("remainder", [ANY, DIVISOR], NUMBERS),
        Row("neg", ONE, NUMBERS, BIT_EXACT),
        Row("abs", ONE, NUMBERS, BIT_EXACT),
        Row("sign", ONE, NUMBERS_AND_BOOL, EQUAL),
        Row("square", ONE, NUMBERS, BIT_EXACT),
        Row("reciprocal", tolerance=BIT_EXACT),
        Row("pow", [ANY, Domain(-3, 4)], NUMBERS),
        Row("pow", ONE, NUMBERS, ROUNDED, lambda x: x**3, "cube"),
        Row("pow", ONE, FLOATS, ROUNDED, lambda x: x**-2, "inverse square"),
        Row("pow", ONE, NUMBERS, ROUNDED, lambda x: x**0, "zeroth"),
        Row("pow", [POSITIVE], NUMBERS_AND_BOOL, ROUNDED, lambda x: x**1.75, "number"),
        Row("pow", ONE, NUMBERS_AND_BOOL, ROUNDED, lambda x: 2**x, "of a number"),
        Row("maximum", TWO, NUMBERS_AND_BOOL, EQUAL),
        Row("minimum", TWO, NUMBERS_AND_BOOL, EQUAL),
        Row("clamp", THREE, NUMBERS, EQUAL),
        Row("clamp", ONE, NUMBERS_AND_BOOL, EQUAL, lambda x: x.clamp(-1, 2), "numbers"),
        Row("clamp", ONE, NUMBERS, EQUAL, lambda x: x.clamp(max=2), "one bound"),
        Row("clamp_min", TWO, NUMBERS, EQUAL),
        Row("clamp_max", TWO, NUMBERS, EQUAL),
        Row("where", [MASK, ANY, ANY], tolerance=BIT_EXACT),
        Row("masked_fill", [ANY, MASK], NUMBERS_AND_BOOL, BIT_EXACT, lambda x, m: x.masked_fill(m, 1)),
        Row("lerp", [ANY, ANY, UNIT], FLOATS, CANCELLING),
        Row("addcmul", THREE, FLOATS, CANCELLING),
        Row("addcdiv", THREE, FLOATS, CANCELLING),
    ],
    "Comparison": [
        *(Row(name, TWO) for name in ["eq", "ne", "lt", "le", "gt", "ge"]),
        Row("gt", call=lambda x: x > 0.5, form="number"),
        Row("isclose", TWO, call=partial(torch.isclose, rtol=0.25, atol=0.5)),
    ],
    "Bitwise": [
        *(Row(f"bitwise_{name}", TWO, INTEGERS + BOOL) for name in ["and", "or", "xor"]),
        Row("bitwise_not", ONE, INTEGERS + BOOL),
        Row("bitwise_left_shift", [ANY, SHIFT], INTEGERS),
        Row("bitwise_right_shift", [Domain(-1e9, 1e9), SHIFT], INTEGERS),
        Row("logical_and", TWO, BOOL),
        Row("logical_or", TWO, BOOL),
        Row("logical_xor", TWO, BOOL),
        Row("logical_not", ONE, BOOL),
    ],
    "Math": [
        *(Row(name) for name in ["exp", "expm1", "erf", "sin", "cos", "tan", "atan"]),
        *(Row(name) for name in ["sinh", "cosh", "tanh", "asinh"]),
        *(Row(name, [POSITIVE]) for name in ["log", "log1p", "sqrt", "rsqrt", "acosh"]),
        *(Row(name, [UNIT]) for name in ["asin", "acos", "atanh"]),
        *(Row(name, ONE, NUMBERS, BIT_EXACT) for name in ["ceil", "floor", "round", "trunc"]),
        *(Row("round", ONE, FLOATS, BIT_EXACT, partial(torch.round, decimals=n), f"{n} decimals") for n in [2, -1]),
        Row("frac", ONE, FLOATS, EQUAL),
        Row("atan2", TWO),
        Row("logaddexp", TWO, FLOATS, CANCELLING),
        Row("lgamma", tolerance=CANCELLING),
    ],
    "Activations": [
        Row("relu", ONE, NUMBERS, EQUAL),
        Row("relu6", ONE, NUMBERS, EQUAL),
        Row("hardtanh", ONE, FLOATS, EQUAL),
        Row("sigmoid"),
        *(Row(name, ONE, FLOATS) for name in ["leaky_relu", "elu", "silu", "softplus"]),
        Row("mish", ONE, FLOATS, Tolerance(6, floor=1e-30)),  # It scales up a subnormal exp(x).
        *(Row(name, ONE, FLOATS, CANCELLING) for name in ["gelu", "hardsigmoid", "hardswish"]),
        Row("gelu", ONE, FLOATS, CANCELLING, partial(F.gelu, approximate="tanh"), "tanh"),
        Row("softplus", ONE, FLOATS, ROUNDED, partial(F.softplus, beta=2, threshold=5), "beta"),
    ],
}
# fmt: on

_SPECIAL_VALUES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5]


def _dense(row: Row, random: Random) -> list[Tensor]:
    return [domain.sample(random, 3, 67) for domain in row.domains]


def _strided(row: Row, random: Random) -> list[Tensor]:
    """The first is transposed, the second is stepped and broadcast, the third is a column."""
    first, *others = row.domains
    shapes = [(70,), (19, 2)]
    rest = [d.sample(random, *shape)[..., ::2] for d, shape in zip(others, shapes, strict=False)]
    return [first.sample(random, 35, 19).T, *rest]


def _special(row: Row, random: Random) -> list[Tensor]:
    values = torch.tensor(_SPECIAL_VALUES, dtype=torch.float64)
    grids = torch.meshgrid([values] * len(row.domains), indexing="ij")
    return [
        grid.flatten().to(domain.dtype or random.dtype)
        for grid, domain in zip(grids, row.domains, strict=True)
    ]


def _cases(row: Row) -> Iterator[Case]:
    def case(variant: str, function: Any, arguments: Any, dtypes: DTypes) -> Case:
        variant = f"{row.form}, {variant}" if row.form else variant
        return Case(row.name, variant, function, partial(arguments, row), dtypes, row.tolerance)

    floats = tuple(dtype for dtype in row.dtypes if dtype.is_floating_point)
    yield case("dense", row.function, _dense, row.dtypes)
    yield case("strided", row.function, _strided, row.dtypes)
    if floats:
        yield case("special values", row.function, _special, floats)
    if not row.call and hasattr(Tensor, method := f"{row.name}_"):
        yield case("in place", getattr(Tensor, method), _strided, floats or row.dtypes)


FAMILIES = {name: [case for row in rows for case in _cases(row)] for name, rows in ROWS.items()}

FAMILIES["Arithmetic"] += [
    Case("add", "threads", torch.add, lambda r: (r(300, 500), r(500)), FLOATS, BIT_EXACT),
    Case("add", "short rows", torch.add, lambda r: (r(500, 3), r(3)), NUMBERS, BIT_EXACT),
    Case(
        "mul",
        "mixed dtypes",
        torch.mul,
        lambda r: (r(5, 70), r(70, dtype=torch.float16)),
        NUMBERS_AND_BOOL,
        BIT_EXACT,
    ),
]
FAMILIES["Comparison"] += [
    Case("equal", "same", torch.equal, lambda r: [r(70, 90)] * 2, NUMBERS_AND_BOOL),
    Case("equal", "different", torch.equal, lambda r: (r(70, 90), r(70, 90)), NUMBERS_AND_BOOL),
]
FAMILIES["Activations"] += [
    Case("dropout", "inference", F.dropout, lambda r: (r(9), 0.5, False), ALL_DTYPES, BIT_EXACT),
]
