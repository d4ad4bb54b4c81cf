"""Layers that are composed of other kernels, and bags of embeddings."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.testing.checks.case import NARROW_FLOATS, Case, Random

_Shape = tuple[int, ...]

_GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}


def _recurrent(
    variant: str, steps: int, batch: int, *, layers: int = 1, both_ways: bool = False, bias: bool
) -> Iterator[Case]:
    features, size, directions = 11, 19, 1 + both_ways

    def arguments(name: str, random: Random) -> list[Any]:
        width, parameters = _GATES[name] * size, []
        for sweep in range(layers * directions):
            inputs = features if sweep < directions else directions * size
            shapes: list[_Shape] = [(width, inputs), (width, size), *[(width,)] * (2 * bias)]
            parameters += [random(*shape, low=-0.2, high=0.2) for shape in shapes]
        states = [random(layers * directions, batch, size, low=-1, high=1) for _ in range(2)]
        batch_first = both_ways
        x = random(batch, steps, features) if batch_first else random(steps, batch, features)
        first = states if name == "lstm" else states[0]
        return [x, first, parameters, bias, layers, 0.5, False, both_ways, batch_first]

    for name in _GATES:
        dtypes = (torch.float32, torch.float64)
        yield Case(name, variant, getattr(torch, name), partial(arguments, name), dtypes)


def _transposed(variant: str, image: _Shape, weight: _Shape, **options: Any) -> Iterator[Case]:
    name, filters = f"conv_transpose{len(image) - 2}d", weight[1] * options.get("groups", 1)
    case = partial(Case, name, function=partial(getattr(F, name), **options))
    yield case(variant, arguments=lambda r: (r(*image), r(*weight), r(filters)))
    if len(image) == 4:
        last = f"{variant}, channels last"
        yield case(last, arguments=lambda r: (r.channels_last(*image), r(*weight)))


def _bags(mode: str) -> Iterator[Case]:
    case = partial(Case, "embedding_bag", function=partial(F.embedding_bag, mode=mode))
    yield case(f"{mode}, equal", arguments=lambda r: (r.indices(9, 3, below=50), r(50, 37)))
    yield case(
        f"{mode}, ragged and padded",
        function=partial(F.embedding_bag, mode=mode, padding_idx=-1),
        arguments=lambda r: (r.indices(12, below=4), r(37, 4).T, torch.tensor([0, 1, 1, 5, 9])),
    )


def _weighted_bags(index: Tensor, table: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(
        index, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


_ENDS = torch.tensor([2, 2, 21, 22], dtype=torch.int32)

# fmt: off
FAMILIES = {
    "Layers": [
        *_recurrent("few steps", 3, 1, bias=False),
        *_recurrent("packed, stacked, both ways", 17, 5, layers=2, both_ways=True, bias=True),
        *_transposed("overlapping", (2, 5, 19), (5, 3, 16), stride=8, padding=4),
        *_transposed("side by side", (2, 9, 5, 7), (9, 6, 2, 2), stride=2),
        *_transposed("uneven phases", (2, 9, 5, 7), (9, 6, 3, 5), stride=(2, 3), padding=(1, 4), output_padding=1),
        *_transposed("groups", (1, 6, 5, 7), (6, 2, 3, 3), groups=3),
        *_transposed("depthwise", (1, 19, 5, 7), (19, 1, 4, 4), stride=2, padding=1, groups=19),
        *(case for mode in ("sum", "mean", "max") for case in _bags(mode)),
        Case("embedding_bag", "weighted", _weighted_bags, lambda r: (r.indices(7, below=50), r(50, 37), torch.tensor([0, 3, 7]), r(7))),
        Case("grouped_mm", "row-major", lambda a, b, ends: F.grouped_mm(a, b, offs=ends), lambda r: (r(22, 24), r(4, 24, 40), _ENDS), NARROW_FLOATS),
        Case("grouped_mm", "column-major", lambda a, b, ends: F.grouped_mm(a, b, offs=ends), lambda r: (r(22, 24), r(4, 40, 24).mT, _ENDS), NARROW_FLOATS),
    ],
}
