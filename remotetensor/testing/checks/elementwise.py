"""Elementwise operations. Each overload stands for a case in every layout."""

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
class Overload:
    name: str
    domains: Sequence[Domain] = (ANY,)
    dtypes: DTypes = NUMBERS_AND_BOOL
    tolerance: Tolerance = ROUNDED
    call: Callable[..., Any] | None = None
    """By default, the function of this name in `torch` or `torch.nn.functional`."""
    form: str = ""
    """Tells apart the overloads of one operation."""

    @property
    def function(self) -> Callable[..., Any]:
        return self.call or getattr(torch, self.name, None) or getattr(F, self.name)


# fmt: off
OVERLOADS = {
    "Arithmetic": [
        Overload("add", TWO, NUMBERS_AND_BOOL, BIT_EXACT),
        Overload("add", TWO, NUMBERS, CANCELLING, partial(torch.add, alpha=2), "alpha"),
        Overload("add", ONE, NUMBERS_AND_BOOL, BIT_EXACT, lambda x: x + 0.3, "number"),
        Overload("sub", TWO, NUMBERS, BIT_EXACT),
        Overload("rsub", ONE, NUMBERS, BIT_EXACT, lambda x: 3 - x),
        Overload("mul", TWO, NUMBERS_AND_BOOL, BIT_EXACT),
        Overload("mul", ONE, NUMBERS_AND_BOOL, BIT_EXACT, lambda x: 0.3 * x, "number"),
        Overload("div", TWO, tolerance=BIT_EXACT),
        Overload("div", [ANY, DIVISOR], NUMBERS, ROUNDED, partial(torch.div, rounding_mode="trunc"), "trunc"),
        Overload("rdiv", ONE, NUMBERS_AND_BOOL, BIT_EXACT, lambda x: 3 / x),
        Overload("floor_divide", [ANY, DIVISOR], NUMBERS),
        Overload("fmod", [ANY, DIVISOR], NUMBERS),
        Overload("remainder", [ANY, DIVISOR], NUMBERS),
        Overload("neg", ONE, NUMBERS, BIT_EXACT),
        Overload("abs", ONE, NUMBERS, BIT_EXACT),
        Overload("sign", ONE, NUMBERS_AND_BOOL, EQUAL),
        Overload("square", ONE, NUMBERS, BIT_EXACT),
        Overload("reciprocal", tolerance=BIT_EXACT),
        Overload("pow", [ANY, Domain(-3, 4)], NUMBERS),
        Overload("pow", ONE, NUMBERS, ROUNDED, lambda x: x**3, "cube"),
        Overload("pow", ONE, FLOATS, ROUNDED, lambda x: x**-2, "inverse square"),
        Overload("pow", ONE, NUMBERS, ROUNDED, lambda x: x**0, "zeroth"),
        Overload("pow", [POSITIVE], NUMBERS_AND_BOOL, ROUNDED, lambda x: x**1.75, "number"),
        Overload("pow", ONE, NUMBERS_AND_BOOL, ROUNDED, lambda x: 2**x, "of a number"),
        Overload("maximum", TWO, NUMBERS_AND_BOOL, EQUAL),
        Overload("minimum", TWO, NUMBERS_AND_BOOL, EQUAL),
        Overload("clamp", THREE, NUMBERS, EQUAL),
        Overload("clamp", ONE, NUMBERS_AND_BOOL, EQUAL, lambda x: x.clamp(-1, 2), "numbers"),
        Overload("clamp", ONE, NUMBERS, EQUAL, lambda x: x.clamp(max=2), "one bound"),
        Overload("clamp_min", TWO, NUMBERS, EQUAL),
        Overload("clamp_max", TWO, NUMBERS, EQUAL),
        Overload("where", [MASK, ANY, ANY], tolerance=BIT_EXACT),
        Overload("masked_fill", [ANY, MASK], NUMBERS_AND_BOOL, BIT_EXACT, lambda x, m: x.masked_fill(m, 1)),
        Overload("lerp", [ANY, ANY, UNIT], FLOATS, CANCELLING),
        Overload("addcmul", THREE, FLOATS, CANCELLING),
        Overload("addcdiv", THREE, FLOATS, CANCELLING),
    ],
    "Comparison": [
        *(Overload(name, TWO) for name in ["eq", "ne", "lt", "le", "gt", "ge"]),
        Overload("gt", call=lambda x: x > 0.5, form="number"),
        Overload("isclose", TWO, call=partial(torch.isclose, rtol=0.25, atol=0.5)),
    ],
    "Bitwise": [
        *(Overload(f"bitwise_{name}", TWO, INTEGERS + BOOL) for name in ["and", "or", "xor"]),
        Overload("bitwise_not", ONE, INTEGERS + BOOL),
        Overload("bitwise_left_shift", [ANY, SHIFT], INTEGERS),
        Overload("bitwise_right_shift", [Domain(-1e9, 1e9), SHIFT], INTEGERS),
        Overload("logical_and", TWO, BOOL),
        Overload("logical_or", TWO, BOOL),
        Overload("logical_xor", TWO, BOOL),
        Overload("logical_not", ONE, BOOL),
    ],
    "Math": [
        *(Overload(name) for name in ["exp", "expm1", "erf", "sin", "cos", "tan", "atan"]),
        *(Overload(name) for name in ["sinh", "cosh", "tanh", "asinh"]),
        *(Overload(name, [POSITIVE]) for name in ["log", "log1p", "sqrt", "rsqrt", "acosh"]),
        *(Overload(name, [UNIT]) for name in ["asin", "acos", "atanh"]),
        *(Overload(name, ONE, NUMBERS, BIT_EXACT) for name in ["ceil", "floor", "round", "trunc"]),
        *(Overload("round", ONE, FLOATS, BIT_EXACT, partial(torch.round, decimals=n), f"{n} decimals") for n in [2, -1]),
        Overload("frac", ONE, FLOATS, EQUAL),
        Overload("atan2", TWO),
        Overload("logaddexp", TWO, FLOATS, CANCELLING),
        Overload("lgamma", tolerance=CANCELLING),
    ],
    "Activations": [
        Overload("relu", ONE, NUMBERS, EQUAL),
        Overload("relu6", ONE, NUMBERS, EQUAL),
        Overload("hardtanh", ONE, FLOATS, EQUAL),
        Overload("sigmoid"),
        *(Overload(name, ONE, FLOATS) for name in ["leaky_relu", "elu", "silu", "softplus"]),
        Overload("mish", ONE, FLOATS, Tolerance(6, floor=1e-30)),  # It scales up a subnormal exp(x).
        *(Overload(name, ONE, FLOATS, CANCELLING) for name in ["gelu", "hardsigmoid", "hardswish"]),
        Overload("gelu", ONE, FLOATS, CANCELLING, partial(F.gelu, approximate="tanh"), "tanh"),
        Overload("softplus", ONE, FLOATS, ROUNDED, partial(F.softplus, beta=2, threshold=5), "beta"),
    ],
}
# fmt: on

_SPECIAL_VALUES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5]


def _dense(op: Overload, random: Random) -> list[Tensor]:
    return [domain.sample(random, 3, 67) for domain in op.domains]


def _strided(op: Overload, random: Random) -> list[Tensor]:
    """The first is transposed, the second is stepped and broadcast, the third is a column."""
    first, *others = op.domains
    shapes = [(70,), (19, 2)]
    rest = [d.sample(random, *shape)[..., ::2] for d, shape in zip(others, shapes, strict=False)]
    return [first.sample(random, 35, 19).T, *rest]


def _special(op: Overload, random: Random) -> list[Tensor]:
    values = torch.tensor(_SPECIAL_VALUES, dtype=torch.float64)
    grids = torch.meshgrid([values] * len(op.domains), indexing="ij")
    return [
        grid.flatten().to(domain.dtype or random.dtype)
        for grid, domain in zip(grids, op.domains, strict=True)
    ]


def _cases(op: Overload) -> Iterator[Case]:
    def case(variant: str, function: Any, arguments: Any, dtypes: DTypes) -> Case:
        variant = f"{op.form}, {variant}" if op.form else variant
        return Case(op.name, variant, function, partial(arguments, op), dtypes, op.tolerance)

    floats = tuple(dtype for dtype in op.dtypes if dtype.is_floating_point)
    yield case("dense", op.function, _dense, op.dtypes)
    yield case("strided", op.function, _strided, op.dtypes)
    if floats:
        yield case("special values", op.function, _special, floats)
    if not op.call and hasattr(Tensor, method := f"{op.name}_"):
        yield case("in place", getattr(Tensor, method), _strided, floats or op.dtypes)


FAMILIES = {name: [case for op in ops for case in _cases(op)] for name, ops in OVERLOADS.items()}

# fmt: off
FAMILIES["Arithmetic"] += [
    Case("add", "threads", torch.add, lambda r: (r(300, 500), r(500)), FLOATS, BIT_EXACT),
    Case("add", "short rows", torch.add, lambda r: (r(500, 3), r(3)), NUMBERS, BIT_EXACT),
    Case("mul", "mixed dtypes", torch.mul, lambda r: (r(5, 70), r(70, dtype=torch.float16)), NUMBERS_AND_BOOL, BIT_EXACT),
]
FAMILIES["Comparison"] += [
    Case("equal", "same", torch.equal, lambda r: [r(70, 90)] * 2, NUMBERS_AND_BOOL),
    Case("equal", "different", torch.equal, lambda r: (r(70, 90), r(70, 90)), NUMBERS_AND_BOOL),
]
FAMILIES["Activations"] += [
    Case("dropout", "inference", F.dropout, lambda r: (r(9), 0.5, False), ALL_DTYPES, BIT_EXACT),
]
