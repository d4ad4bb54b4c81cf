"""Copies, casts, fills and indexing. All are bit-exact, in every dtype."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.testing.agreement import BIT_EXACT
from remotetensor.testing.checks.case import ALL_DTYPES, Case, Random, dtype_name

_CASTS = ["float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"]
_RUNS = torch.tensor([6, 7, 8, 0, 3])


def _case(name: str, variant: str, arguments: Any, function: Any = None, **options: Any) -> Case:
    function = function or getattr(torch, name, None)
    function = function if callable(function) else getattr(Tensor, name)
    return Case(name, variant, function, arguments, ALL_DTYPES, BIT_EXACT, **options)


def _castable(random: Random, *shape: int) -> Tensor:
    """In the range of every dtype: outside it, a cast from a float is undefined."""
    return random(*shape, low=0, high=100)


def _conversions(to: torch.dtype) -> Iterator[Case]:
    case, name = partial(_case, casts_to=to), dtype_name(to)
    yield case("to", name, lambda r: (_castable(r, 3, 67), to))
    variant = f"transposed, to {name}"
    yield case("copy_", variant, lambda r: (r(35, 70, dtype=to), _castable(r, 70, 35).T))
    if to in (torch.float64, torch.float32):
        yield case("type_as", name, lambda r: (r(3, 67), r(1, dtype=to)))
        yield case("type", name, lambda r: (r(3, 67), to))


# fmt: off
FAMILIES = {
    "Data movement": [
        *(case for dtype in ALL_DTYPES for case in _conversions(dtype)),
        _case("copy_", "broadcast, into steps", lambda r: (r(9, 74)[:, ::2], r(37))),
        *(_case(name, "stepped", lambda r: [_castable(r, 3, 134)[:, ::2]]) for name in _CASTS),
        _case("clone", "threads", lambda r: [r(150_000)]),
        _case("clone", "channels last", lambda r: [r.channels_last(2, 19, 5, 7)]),
        _case("contiguous", "transposed", lambda r: [r(70, 37).T]),
        _case("contiguous", "expanded", lambda r: [r(9, 1).expand(9, 70)]),
        _case("contiguous", "to channels last", lambda r: [r(2, 19, 5, 7)], partial(Tensor.contiguous, memory_format=torch.channels_last)),
        _case("fill_", "number", lambda r: (r(3, 67), 1), Tensor.fill_),
        _case("fill_", "tensor, into steps", lambda r: (r(3, 67)[:, ::3], r()), Tensor.fill_),
        _case("zero_", "offset", lambda r: [r(3, 67)[:, 1:]]),
        _case("empty_like", "transposed", lambda r: [r(3, 7).T], lambda x: torch.empty_like(x).zero_()),
        _case("zeros_like", "transposed", lambda r: [r(3, 67).T]),
        _case("ones_like", "transposed", lambda r: [r(3, 67).T]),
        _case("full_like", "transposed", lambda r: (r(3, 67).T, 1)),
        _case("new_empty", "dense", lambda r: [r(1)], lambda x: x.new_empty(3, 67).zero_()),
        _case("new_zeros", "dense", lambda r: (r(1), (3, 67))),
        _case("new_ones", "dense", lambda r: (r(1), (3, 67))),
        _case("new_full", "dense", lambda r: (r(1), (3, 67), 1)),
        _case("pad", "both sides", lambda r: (r(3, 5, 67), (1, 2, 0, 3), "constant", 1), F.pad),
        _case("pad", "channels last", lambda r: (r.channels_last(2, 19, 5, 7), (0, 1)), F.pad),
        _case("pad", "by nothing", lambda r: (r(3, 67).T, (0, 0)), F.pad),
        _case("cat", "rows", lambda r: ([r(3, 67), r(0, 67), r(67, 5).T], 0)),
        _case("cat", "mixed dtypes", lambda r: ([r(3, 67), r(3, 2, dtype=torch.int32)], 1)),
        _case("stack", "first", lambda r: ([r(3, 67), r(3, 67)], 0)),
        _case("stack", "last", lambda r: ([r(3, 67), r(3, 67)], -1)),
        _case("index_copy", "runs", lambda r: (r(9, 37).T, 0, _RUNS, r(5, 9))),
        _case("index_copy", "in place", lambda r: (r(2, 9, 37), 1, _RUNS, r(2, 5, 37)), Tensor.index_copy_),
        _case("index_select", "rows", lambda r: (r(9, 37), 0, r.indices(20, below=9))),
        _case("index_select", "columns", lambda r: (r(9, 37), 1, r.indices(20, below=37))),
        _case("gather", "transposed", lambda r: (r(37, 9).T, 1, r.indices(7, 20, below=37))),
        _case("take_along_dim", "broadcast", lambda r: (r(1, 9, 37), r.indices(2, 5, 1, below=9), 1)),
        _case("scatter", "long rows", lambda r: (r(3, 900), 1, r.indices(2, 9000, below=900), r(3, 9001))),
        _case("scatter", "transposed", lambda r: (r(37, 9).T, 0, r.indices(20, 7, below=9), r(7, 20).T)),
        _case("scatter", "a number, in place", lambda r: (r(9, 74)[:, ::2], -1, r.indices(9, 3, below=37), 1), Tensor.scatter_),
    ],
}
