"""Convolution, pooling, embedding and attention."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.testing.agreement import BIT_EXACT, EQUAL, SUMMED, Tolerance
from remotetensor.testing.checks.case import ALL_DTYPES, FLOATS, Case, Random

_Shape = tuple[int, ...]


def _conv(variant: str, image: _Shape, weight: _Shape, **options: Any) -> Iterator[Case]:
    name = f"conv{len(image) - 2}d"
    case = partial(Case, name, function=partial(getattr(F, name), **options))
    yield case(variant, arguments=lambda r: (r(*image), r(*weight), r(weight[0])))
    if len(image) == 4:
        yield case(
            f"{variant}, channels last",
            arguments=lambda r: (r.channels_last(*image), r.channels_last(*weight), r(weight[0])),
        )


def _pool(name: str, variant: str, tolerance: Tolerance, **options: Any) -> Iterator[Case]:
    function, image = partial(getattr(F, name), **options), (2, 19, 12, 21)
    case = partial(Case, name, function=function, dtypes=FLOATS, tolerance=tolerance)
    yield case(variant, arguments=lambda r: [r(*image)])
    yield case(f"{variant}, channels last", arguments=lambda r: [r.channels_last(*image)])


def _additive_mask(random: Random, queries: int, keys: int) -> Tensor:
    return random(2, 1, queries, keys).masked_fill(random.mask(keys), -math.inf)


def _mask_of_rows_and_tiles(random: Random, queries: int, keys: int) -> Tensor:
    """The first query sees nothing, and the others only the last keys."""
    mask = torch.zeros(queries, keys, dtype=torch.bool)
    mask[1:, -9:] = True
    return mask


def _attention(
    variant: str,
    mask: Callable[[Random, int, int], Tensor] | None = None,
    key_heads: int = 4,
    value_features: int = 20,
    **options: Any,
) -> Iterator[Case]:
    def arguments(queries: int, keys: int, random: Random) -> list[Tensor | None]:
        def heads(count: int, positions: int, features: int) -> Tensor:
            return random(2, positions, count, features, low=-1, high=1).transpose(1, 2)

        return [
            heads(4, queries, 20),
            heads(key_heads, keys, 20),
            heads(key_heads, keys, value_features),
            mask(random, queries, keys) if mask else None,
        ]

    name = "scaled_dot_product_attention"
    function = partial(F.scaled_dot_product_attention, **options)
    for algorithm, queries in {"few queries": 3, "tiled": 70}.items():
        yield Case(name, f"{algorithm}, {variant}", function, partial(arguments, queries, 300))


def _multi_head_attention(x: Tensor, *weights: Tensor) -> Tensor:
    in_weight, in_bias, out_weight, out_bias = weights
    return F.multi_head_attention_forward(
        *(x, x, x, x.size(-1), 4, in_weight, in_bias, None, None, False, 0.0, out_weight, out_bias),
        training=False,
        need_weights=False,
    )[0]


def _projections(random: Random) -> list[Tensor]:
    # Positive, so that the half types' rounding between the steps is not magnified.
    shapes = [(9, 2, 32), (96, 32), (96,), (32, 32), (32,)]
    return [random(*shape, low=0, high=0.5) for shape in shapes]


# fmt: off
FAMILIES = {
    "Networks": [
        *_conv("as a matmul", (2, 5, 70), (12, 5, 3), padding=1),
        *_conv("direct", (2, 5, 70), (3, 5, 10), stride=5),
        *_conv("depthwise", (2, 6, 70), (6, 1, 5), padding="same", dilation=2, groups=6),
        *_conv("1x1", (2, 19, 9, 11), (21, 19, 1, 1)),
        *_conv("1x1, strided", (2, 19, 9, 11), (21, 19, 1, 1), stride=2),
        *_conv("as a matmul", (2, 9, 13, 21), (20, 9, 3, 3), padding=1),
        *_conv("as a matmul, narrow", (2, 9, 23, 3), (20, 9, 3, 3), padding=(1, 0)),
        *_conv("as a matmul, split depth", (1, 240, 5, 5), (12, 240, 3, 3), padding=1),
        *_conv("small images", (5, 19, 3, 4), (21, 19, 3, 3), padding=1, stride=(1, 2)),
        *_conv("Winograd", (2, 32, 23, 24), (48, 32, 3, 3), padding=1),
        *_conv("strided and dilated", (2, 3, 23, 29), (12, 3, 3, 5), stride=(2, 3), dilation=2),
        *_conv("groups", (2, 6, 9, 11), (30, 2, 3, 3), padding=2, groups=3),
        *_conv("direct", (2, 5, 13, 21), (6, 5, 3, 3), padding=1),
        *_conv("direct, in bands", (1, 8, 70, 60), (2, 8, 3, 3), padding=1),
        *_conv("depthwise", (2, 75, 9, 14), (75, 1, 3, 3), padding=1, groups=75),
        *_conv("depthwise, strided", (2, 32, 13, 21), (32, 1, 5, 5), stride=2, groups=32),
        *_pool("max_pool2d", "padded", EQUAL, kernel_size=3, stride=2, padding=1),
        *_pool("max_pool2d", "dilated", EQUAL, kernel_size=2, dilation=2, ceil_mode=True),
        *_pool("avg_pool2d", "padded", SUMMED, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        *_pool("avg_pool2d", "inside", SUMMED, kernel_size=3, padding=1, count_include_pad=False),
        *_pool("adaptive_avg_pool2d", "global", SUMMED, output_size=1),
        *_pool("adaptive_avg_pool2d", "uneven", SUMMED, output_size=(5, 4)),
        Case("embedding", "rows", F.embedding, lambda r: (r.indices(3, 9, below=50), r(50, 37)), ALL_DTYPES, BIT_EXACT),
        *_attention("unmasked"),
        *_attention("causal", is_causal=True),
        *_attention("boolean mask", Random.mask),
        *_attention("transposed mask", lambda r, queries, keys: r.mask(keys, queries).T),
        *_attention("additive mask", _additive_mask, scale=0.5),
        *_attention("masked rows and tiles", _mask_of_rows_and_tiles),
        *_attention("grouped heads", key_heads=2, enable_gqa=True),
        *_attention("narrow values", value_features=7),
        Case("multi_head_attention_forward", "self-attention", _multi_head_attention, _projections),
    ],
}
