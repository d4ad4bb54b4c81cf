"""Gradients of the activations, and of softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.tensors import base_of
from remotetensor.dispatch.autograd.support import (
    Formula,
    as_output,
    gradients_in_torch,
    is_worth_a_kernel,
    runs_kernels,
    without_autocast,
)
from remotetensor.dispatch.kernels import kernel

aten = torch.ops.aten

# Below these sizes Python's cost decides. Torch's loops are as fast for the cheapest, which gain
# only where its results are fresh pages and ours come from the allocator's cache.
FEWEST_ELEMENTS = {
    **dict.fromkeys(["gelu", "gelu_tanh", "tanh", "elu", "mish"], 1 << 14),
    **dict.fromkeys(["silu", "sigmoid", "softmax"], 1 << 18),
    **dict.fromkeys(["relu", "leaky_relu", "hardswish"], 1 << 20),
}

# As in torch, these keep their result and not their input, so the input stays writable.
_BY_RESULT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, result: aten.threshold_backward(grad, result, 0),
    "sigmoid": aten.sigmoid_backward,
    "tanh": aten.tanh_backward,
}
_BY_INPUT = ("leaky_relu", "elu", "gelu", "gelu_tanh", "silu", "mish", "hardswish")

_backward = {
    name: kernel("activation_backward", f"{name.removesuffix('_tanh')}_backward")
    for name in (*_BY_RESULT, *_BY_INPUT)
}
_softmax_backward = {
    False: kernel("softmax_backward", "softmax_backward"),
    True: kernel("softmax_backward", "log_softmax_backward"),
}


class _Activation(Formula):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, function: Callable[[Tensor], Tensor], name: str, parameter: float
    ) -> Tensor:
        result = function(input)
        if result is input:
            ctx.mark_dirty(input)
        ctx.save_for_backward(result if name in _BY_RESULT else input)
        ctx.options = function, name, parameter
        return result

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        function, name, parameter = ctx.options
        result = _backward[name](grad, saved, name, parameter) if runs_kernels() else NotImplemented
        if result is NotImplemented and name in _BY_RESULT:
            result = _BY_RESULT[name](grad, saved)
        elif result is NotImplemented:
            (result,) = gradients_in_torch(function, [saved], [True], grad)
        return result, None, None, None


def _apply(input: Tensor, function: Callable[..., Tensor], name: str, parameter: float = 0) -> Any:
    if not is_worth_a_kernel(input, FEWEST_ELEMENTS[name]):
        return NotImplemented
    return _Activation.apply(input, function, name, parameter)


def _without_options(name: str, function: Callable[..., Tensor]) -> Callable[..., Any]:
    def formula(input: Tensor, inplace: bool = False, out: None = None) -> Any:
        return NotImplemented if inplace else _apply(input, function, name)

    return formula


def relu(input: Tensor, inplace: bool = False) -> Any:
    return relu_(input) if inplace else _apply(input, torch.relu, "relu")


def relu_(input: Tensor) -> Any:
    # Torch refuses a leaf and some views, and does so before it writes.
    if input.is_leaf or base_of(input) is not input:
        return NotImplemented
    return _apply(input, torch.relu_, "relu")


def gelu(input: Tensor, *, approximate: str = "none", out: None = None) -> Any:
    name = "gelu_tanh" if approximate == "tanh" else "gelu"
    return _apply(input, partial(F.gelu, approximate=approximate), name)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    function = partial(F.leaky_relu, negative_slope=negative_slope)
    return NotImplemented if inplace else _apply(input, function, "leaky_relu", negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Any:
    return NotImplemented if inplace else _apply(input, partial(F.elu, alpha=alpha), "elu", alpha)


class _Softmax(Formula):
    @staticmethod
    def forward(ctx: Any, input: Tensor, logarithm: bool) -> Tensor:
        result = as_output(input.log_softmax(-1) if logarithm else input.softmax(-1))
        ctx.save_for_backward(result)
        ctx.logarithm = logarithm
        return result

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return softmax_gradient(grad, *ctx.saved_tensors, logarithm=ctx.logarithm), None


def softmax_gradient(grad: Tensor, result: Tensor, *, logarithm: bool) -> Any:
    """Along the last dimension."""
    if runs_kernels():
        found = _softmax_backward[logarithm](grad, result, logarithm)
        if found is not NotImplemented:
            return found
    if logarithm:
        return grad - result.exp() * grad.sum(-1, keepdim=True)
    return result * (grad - (grad * result).sum(-1, keepdim=True))


def _softmax(logarithm: bool) -> Callable[..., Any]:
    def formula(
        input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, **_: Any
    ) -> Any:
        suits = (
            dim in (-1, input.dim() - 1)
            and dtype in (None, input.dtype)
            and is_worth_a_kernel(input, FEWEST_ELEMENTS["softmax"])
        )
        return _Softmax.apply(input, logarithm) if suits else NotImplemented

    return formula


FORMULAS: dict[str, Callable[..., Any]] = {
    "relu": relu,
    "relu_": relu_,
    "gelu": gelu,
    "leaky_relu": leaky_relu,
    "elu": elu,
    "sigmoid": _without_options("sigmoid", torch.sigmoid),
    "tanh": _without_options("tanh", torch.tanh),
    "silu": _without_options("silu", F.silu),
    "mish": _without_options("mish", F.mish),
    "hardswish": _without_options("hardswish", F.hardswish),
    "softmax": _softmax(logarithm=False),
    "log_softmax": _softmax(logarithm=True),
}
