"""Operations that choose elements by their values. Ties must fall as they do in torch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from remotetensor.testing.agreement import BIT_EXACT
from remotetensor.testing.checks.case import INTEGERS, NARROW_FLOATS, NUMBERS, Case, Random


def _mostly_masked(r: Random, *shape: int) -> Tensor:
    """As logits are after a top-k filter."""
    return r(*shape).masked_fill(r(*shape, low=0, high=1) > 0.01, -torch.inf)


def _whole(r: Random, *shape: int) -> Tensor:
    return r.indices(*shape, below=7).to(r.dtype)


def _many_tests(r: Random) -> tuple[Tensor, Tensor]:
    """Some elements lie below all the tests, and some above."""
    return (r.indices(70, 37, below=300).T - 150).to(r.dtype), (r.indices(30, below=7) * 9 - 20).to(
        r.dtype
    )


def _special(r: Random, *shape: int) -> Tensor:
    values = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, 1, -1], dtype=r.dtype)
    return values[r.indices(*shape, below=len(values))]


_ROWS: dict[str, Callable[[Random], Tensor]] = {
    "short rows": lambda r: _whole(r, 5, 7, 13),
    "long rows": lambda r: r(3, 1500),
    "one row for all threads": lambda r: r(9000),
    "mostly masked": lambda r: _mostly_masked(r, 2, 3001),
    "special values": lambda r: _special(r, 2, 700),
    "transposed": lambda r: _whole(r, 300, 5).T,
}


def _ordering(name: str, **options: object) -> Iterator[Case]:
    call = partial(getattr(torch, name), **options)
    given = ", ".join(f"{key}={value}" for key, value in options.items())
    for variant, make in _ROWS.items():
        arguments = partial(lambda make, r: [make(r)], make)
        yield Case(name, f"{variant}, {given}", call, arguments, NARROW_FLOATS, BIT_EXACT)


def _draw(weights: Tensor, count: int) -> tuple[Tensor, list[int]]:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.multinomial(weights, count, generator=generator)
    return drawn, torch.randint(2**30, [3], generator=generator).tolist()


_multinomial = partial(Case, "multinomial", function=_draw, dtypes=(torch.float32,))
_isin = partial(Case, "isin", function=torch.isin, dtypes=NUMBERS)

# fmt: off
FAMILIES = {
    "Selection": [
        *_ordering("sort", descending=False),
        *_ordering("argsort", descending=True),
        *_ordering("topk", k=4),
        *_ordering("topk", k=12, largest=False, sorted=False),
        _multinomial("short rows", arguments=lambda r: (r(9, 5, low=0), 1)),
        _multinomial("mostly masked", arguments=lambda r: (_mostly_masked(r, 3, 3001).softmax(1), 1)),
        _multinomial("several samples", arguments=lambda r: (r(2000, low=0), 8)),
        _isin("one test", arguments=lambda r: (_whole(r, 5, 37), _whole(r, 1))),
        _isin("several tests", arguments=lambda r: (_whole(r, 37, 5).T, _whole(r, 2, 2))),
        _isin("many tests", arguments=_many_tests, dtypes=INTEGERS),
        _isin("many tests, inverted", function=partial(torch.isin, invert=True), arguments=_many_tests, dtypes=INTEGERS),
        _isin("inverted", function=partial(torch.isin, invert=True), arguments=lambda r: (_whole(r, 70), _whole(r, 3))),
    ],
}
