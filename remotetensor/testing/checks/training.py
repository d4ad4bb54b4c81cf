"""Forward and backward passes. Each is large enough to be worth its kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.dispatch.autograd.activations import FEWEST_ELEMENTS
from remotetensor.testing.agreement import Tolerance
from remotetensor.testing.checks.case import FLOATS, Case, DTypes, Random

_WIDE = (torch.float32, torch.float64)
_SINGLE = (torch.float32,)
_TOLERANCE = Tolerance(64, floor=None)


def _both_passes(function: Callable[..., Tensor], trained: int, *arguments: Any) -> list[Tensor]:
    """The result, and the gradients of the first arguments. The last is the result's gradient."""
    inputs = [x.requires_grad_() for x in arguments[:trained]]
    with torch.enable_grad():
        result = function(*arguments[:-1])
    gradients = torch.autograd.grad(result, inputs, arguments[-1])
    return [result.detach(), *(x.contiguous() for x in gradients)]


def _case(
    operation: str,
    variant: str,
    function: Callable[..., Tensor],
    arguments: Callable[[Random], Any],
    trained: int = 1,
    dtypes: DTypes = _WIDE,
) -> Case:
    run = partial(_both_passes, function, trained)
    return Case(f"{operation}_backward", variant, run, arguments, dtypes, _TOLERANCE)


def _activation(name: str, dtypes: DTypes = _WIDE, **options: Any) -> Case:
    rows = FEWEST_ELEMENTS[name] // 517 + 1
    function = partial(getattr(torch if name in ("sigmoid", "tanh") else F, name), **options)
    variant = ", ".join(f"{key}={value}" for key, value in options.items()) or "dense"
    return _case(name, variant, function, lambda r: (r(rows, 517), r(rows, 517)), 1, dtypes)


def _labels(r: Random, rows: int, classes: int) -> Tensor:
    return r.indices(rows, below=classes).masked_fill(r.mask(rows), -100)


def _loss(variant: str, weighted: bool = False, **options: Any) -> Case:
    def arguments(r: Random) -> Any:
        grad = r(67) if options.get("reduction") == "none" else r()
        return r(67, 1003), _labels(r, 67, 1003), r(1003, low=0.1) if weighted else None, grad

    return _case("cross_entropy", variant, partial(F.cross_entropy, **options), arguments)


def _attention(
    variant: str,
    heads: tuple[int, int],
    queries: int,
    keys: int,
    features: tuple[int, int] = (24, 24),
    mask: Callable[[Random], Tensor] | None = None,
    trained: int = 3,
    **options: Any,
) -> Case:
    def arguments(r: Random) -> Any:
        query = r(2, queries, heads[0], features[0], low=-1, high=1).transpose(1, 2)
        key, value = (r(2, heads[1], keys, size) for size in features)
        return query, key, value, mask and mask(r), r(2, heads[0], queries, features[1])

    function = partial(F.scaled_dot_product_attention, **options)
    return _case("scaled_dot_product_attention", variant, function, arguments, trained)


def _layer(
    operation: str,
    variant: str,
    function: Callable[..., Tensor],
    *shapes: tuple[int, ...],
    channels_last: bool = False,
) -> Case:
    """The shapes are those of the input, of its parameters and of the result."""

    def arguments(r: Random) -> Any:
        return [(r.channels_last if channels_last and len(x) == 4 else r)(*x) for x in shapes]

    return _case(operation, variant, function, arguments, len(shapes) - 1, _SINGLE)


def _batch_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(input, None, None, weight, bias, training=True)


def _optimizer(name: str, variant: str, **options: Any) -> Case:
    def steps(parameter: Tensor, *gradients: Tensor) -> Tensor:
        optimizer = getattr(torch.optim, name)([parameter], lr=0.1, **options)
        for parameter.grad in gradients:
            optimizer.step()
        return parameter

    return Case(
        name.lower(), variant, steps, lambda r: [r(20011) for _ in range(3)], _WIDE, _TOLERANCE
    )


# The largest cases are in float32 alone, to be quick.
# fmt: off
FAMILIES = {
    "Training": [
        _activation("relu", _SINGLE),
        _activation("leaky_relu", _SINGLE, negative_slope=0.2),
        _activation("hardswish", _SINGLE),
        _activation("elu", alpha=0.7),
        _activation("gelu"),
        _activation("gelu", approximate="tanh"),
        _activation("sigmoid", _SINGLE),
        _activation("tanh"),
        _activation("silu", _SINGLE),
        _activation("mish"),
        _case("mish", "two layouts", F.mish, lambda r: (r.channels_last(2, 33, 31, 35), r(2, 33, 31, 35))),
        _case("softmax", "rows", partial(torch.softmax, dim=-1), lambda r: (r(3, 867, 101), r(3, 867, 101)), 1, _SINGLE),
        _case("log_softmax", "rows", partial(torch.log_softmax, dim=1), lambda r: (r(89, 3001), r(89, 3001)), 1, _SINGLE),
        _case("layer_norm", "with parameters", lambda x, w, b: F.layer_norm(x, [301], w, b), lambda r: (r(3, 147, 301), r(301), r(301), r(3, 147, 301)), 3),
        _case("layer_norm", "two dimensions, transposed", lambda x: F.layer_norm(x, [9, 37]), lambda r: (r(400, 37, 9).mT, r(400, 9, 37))),
        _case("rms_norm", "with a weight", lambda x, w: F.rms_norm(x, [2101], w), lambda r: (r(10, 2101), r(2101), r(10, 2101)), 2, FLOATS),
        Case("cross_entropy", "no gradient", F.cross_entropy, lambda r: (r(9, 37), _labels(r, 9, 37))),
        _loss("mean"),
        _loss("weighted", weighted=True),
        _loss("smoothed, summed", label_smoothing=0.1, reduction="sum"),
        _loss("weighted, smoothed, by row", weighted=True, label_smoothing=0.2, reduction="none"),
        _attention("several blocks", (2, 2), 107, 301),
        _attention("causal, grouped heads", (4, 2), 101, 70, is_causal=True, enable_gqa=True),
        _attention("split heads, wide values", (1, 1), 391, 35, (7, 83), scale=0.3),
        _attention("bool mask", (3, 3), 37, 43, mask=lambda r: r.mask(2, 1, 37, 43)),
        _attention("trained mask", (3, 3), 37, 41, mask=lambda r: r(3, 37, 41), trained=4),
        _layer("batch_norm", "planes", _batch_norm, (3, 5, 47, 49), (5,), (5,), (3, 5, 47, 49)),
        _layer("batch_norm", "short planes", _batch_norm, (70, 69, 7), (69,), (69,), (70, 69, 7)),
        _layer("batch_norm", "channels last", _batch_norm, (5, 37, 39, 37), (37,), (37,), (5, 37, 39, 37), channels_last=True),
        _layer("group_norm", "planes", lambda x, w: F.group_norm(x, 3, w), (5, 39, 1351), (39,), (5, 39, 1351)),
        _layer("instance_norm", "planes", F.instance_norm, (3, 5, 47, 49), (3, 5, 47, 49)),
        _layer("max_pool2d", "overlapping", partial(F.max_pool2d, kernel_size=3, stride=2), (2, 19, 23, 21), (2, 19, 11, 10)),
        _layer("max_pool2d", "channels last", partial(F.max_pool2d, kernel_size=3), (4, 35, 63, 60), (4, 35, 21, 20), channels_last=True),
        _layer("avg_pool2d", "overlapping", partial(F.avg_pool2d, kernel_size=3, stride=2), (2, 19, 23, 21), (2, 19, 11, 10)),
        _layer("adaptive_avg_pool2d", "uneven", partial(F.adaptive_avg_pool2d, output_size=5), (2, 19, 23, 21), (2, 19, 5, 5)),
        _layer("convolution", "strided", partial(F.conv2d, stride=2, padding=1), (2, 19, 9, 8), (70, 19, 3, 3), (2, 70, 5, 4)),
        _layer("convolution", "by Winograd", F.conv2d, (2, 32, 23, 22), (48, 32, 3, 3), (2, 48, 21, 20)),
        _layer("convolution", "1x1", F.conv2d, (2, 17, 12, 11), (9, 17, 1, 1), (2, 9, 12, 11)),
        _layer("convolution", "groups", partial(F.conv1d, groups=2, dilation=2), (2, 6, 31), (10, 3, 3), (2, 10, 27)),
        _layer("convolution", "depthwise", partial(F.conv2d, groups=19, padding=1), (2, 19, 5, 7), (19, 1, 3, 3), (2, 19, 5, 7)),
        _optimizer("SGD", "nesterov", momentum=0.9, nesterov=True, weight_decay=0.1),
        _optimizer("Adam", "amsgrad", amsgrad=True, maximize=True),
        _optimizer("AdamW", "defaults"),
    ],
}
# fmt: on

OPERATIONS = {case.operation for case in FAMILIES["Training"]}
"""Only the CPU has them."""
