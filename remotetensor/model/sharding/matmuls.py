"""Matmuls of DTensors, on our kernels.

DTensor computes on its shards from C++, beneath `__torch_function__`. So the matmuls that need no
communication are caught above it. Any other call, and every collective, is left to DTensor, and
a matmul among those is reported as a fallback.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.overrides import TorchFunctionMode

from remotetensor import profiler
from remotetensor._torch.distributed import arrived, dtensor_of, local_of
from remotetensor._torch.tensors import tree_leaves
from remotetensor.backend import native
from remotetensor.core.tensor import PLAIN_TYPES, as_remote
from remotetensor.dispatch.autograd.support import Formula, formulas_are_safe, without_autocast
from remotetensor.weights.layout import dense_strides

_WHOLE, _ROWS, _COLUMNS, _SUMMANDS = Replicate(), Shard(0), Shard(1), Partial()
_MATMUL = torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__
_MM, _ADDMM = (torch.mm, Tensor.mm), (torch.addmm, Tensor.addmm)
_CONTRACTIONS = {
    *(*_MATMUL, *_MM, *_ADDMM, F.linear, torch.einsum, torch.tensordot, Tensor.__rmatmul__),
    *(getattr(x, name) for x in (torch, Tensor) for name in ("bmm", "baddbmm", "mv", "addmv")),
}


def _placements(input: Any, weight: Any, bias: Any) -> list[Placement] | None:
    """Of `linear`'s result, if each rank can compute its part from the shards that it has."""
    operands = (input, weight) if bias is None else (input, weight, bias)
    if not all(type(x) is DTensor and x.device_mesh == weight.device_mesh for x in operands):
        return None
    if input.dim() < 2 or weight.dim() != 2 or input.size(-1) != weight.size(1):
        return None
    if (bias is not None and bias.shape != weight.shape[:1]) or local_of(weight).dim() != 2:
        return None  # A rank outside the mesh has an empty vector.
    return _combined(input.dim(), *(x.placements for x in operands))


@functools.cache
def _combined(dims: int, *operands: tuple[Placement, ...]) -> list[Placement] | None:
    features = Shard(dims - 1)
    # By the input's and the weight's: the bias's, and the result's.
    rules = {
        (_WHOLE, _WHOLE): (_WHOLE, _WHOLE),
        (_ROWS, _WHOLE): (_WHOLE, _ROWS),
        (_WHOLE, _ROWS): (_ROWS, features),
        (features, _COLUMNS): (_WHOLE, _SUMMANDS),
    }
    placements: list[Placement] = []
    for input, weight, *bias in zip(*operands, strict=True):
        rule = rules.get((input, weight))
        if rule is None or bias not in ([], [rule[0]]):
            return None
        placements.append(rule[1])
    return placements


def _local_linear(input: Any, weight: Any, bias: Any, placements: list[Placement]) -> Tensor:
    mesh, rows = weight.device_mesh, arrived(local_of(input))
    share = None if bias is None else arrived(local_of(bias))
    for axis, placement in enumerate(placements):
        if share is not None and placement == _SUMMANDS:
            share = share / mesh.size(axis)
    rows = as_remote(rows) if type(rows) in PLAIN_TYPES else rows
    result = F.linear(rows, arrived(local_of(weight)), share)
    shape = torch.Size((*input.shape[:-1], weight.size(0)))
    return dtensor_of(result, mesh, placements, shape, dense_strides(shape))


class _Linear(Formula):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, placements: Any) -> Tensor:
        needs_input, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(input if needs_weight else None, weight if needs_input else None)
        return _local_linear(input, weight, bias, placements)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        return (
            None if weight is None else linear(grad, weight.t()),
            None if input is None else linear(rows.t(), input.flatten(0, -2).t()),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    placements = _placements(input, weight, bias)
    if placements is not None and not native.active_mode():
        if not torch.is_grad_enabled():
            return _local_linear(input, weight, bias, placements)
        if formulas_are_safe():
            return _Linear.apply(input, weight, bias, placements)  # type: ignore[no-any-return]
    return _in_torch(F.linear, (input, weight, bias), {})  # type: ignore[no-any-return]


def _in_torch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not any(type(x) is DTensor for x in tree_leaves((args, kwargs))):
        return func(*args, **kwargs)
    with profiler.falling_back(func.__name__.strip("_"), "DTensor computes it"):
        return func(*args, **kwargs)


def _as_linear(func: Any, args: Any) -> tuple[Any, Any, Any] | None:
    """The operands of a `linear` that the shards can compute, and that is this matmul."""
    if func in _ADDMM and len(args) == 3:
        bias, input, matrix = args
    elif func in _MM + _MATMUL and len(args) == 2:
        bias, (input, matrix) = None, args
    else:
        return None
    if not all(type(x) is DTensor for x in args) or matrix.dim() != 2:
        return None
    operands = input, matrix.t(), bias
    return operands if (func in _MATMUL or input.dim() == 2) and _placements(*operands) else None


class _OnShards(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and "out" not in kwargs:
            return linear(*args, **kwargs)
        if func not in _CONTRACTIONS:
            return func(*args, **kwargs)
        operands = None if kwargs else _as_linear(func, args)
        return linear(*operands) if operands else _in_torch(func, args, kwargs)


def forward(module: nn.Module, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer's `own` forward, or else its class's."""
    if own is None:
        own, args = type(module).forward, (module, *args)
    elif isinstance(module, nn.Linear) and not torch.is_grad_enabled():
        return own(*args, **kwargs)  # transformers' then computes on the shards by itself.
    if torch.compiler.is_compiling():
        return own(*args, **kwargs)
    with _OnShards():
        return own(*args, **kwargs)
