"""Gradients of pooling along one to three axes, in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.core.tensor import as_remote
from remotetensor.dispatch.autograd.support import (
    Formula,
    are_on_host,
    as_output,
    gradients_in_torch,
    without_autocast,
)
from remotetensor.dispatch.call_info import Function
from remotetensor.dispatch.kernels import Kernel, kernel

_Sizes = int | Sequence[int]

# From these sizes on the kernels pay back a formula's Python. Torch uses no vectors on planes.
FEWEST_ELEMENTS = {"planes": 1 << 14, "others": 1 << 19}


class _Pool(Formula):
    """`results` are the output and any indices. `unpool` takes the input, those and a gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        results: tuple[Tensor, ...],
        pool: Callable[[Tensor], Tensor],
        unpool: Kernel,
    ) -> Tensor:
        ctx.save_for_backward(input, *results[1:])
        ctx.pool, ctx.unpool = pool, unpool
        return results[0]

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        result = NotImplemented if torch.is_grad_enabled() else ctx.unpool(*saved, grad)
        if result is NotImplemented:
            (result,) = gradients_in_torch(ctx.pool, saved[:1], [True], grad)
        return result, None, None, None


class _Mean(Formula):
    """Of whole channels. As in torch, the input is not kept."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, results: tuple[Tensor]) -> Tensor:
        ctx.shape = input.shape
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return (as_remote(grad) / ctx.shape[2:].numel()).expand(ctx.shape).contiguous(), None


def _suits(input: Tensor, axes: int) -> bool:
    fewest = FEWEST_ELEMENTS["planes" if input.is_contiguous() else "others"]
    is_batch = input.dim() == axes + 2 and input.numel() >= fewest
    return is_batch and input.dtype is torch.float32 and are_on_host(input)


def _frozen(options: tuple[Any, ...]) -> tuple[Any, ...]:
    """The caller may change a list of sizes before the backward pass reads it."""
    return tuple(tuple(x) if isinstance(x, list) else x for x in options)


def _max_formula(name: str, axes: int) -> Function:
    function, is_adaptive = getattr(F, name), name.startswith("adaptive")
    forward = kernel("adaptive_max_pool_forward" if is_adaptive else "max_pool_forward", name)
    backward = kernel("max_pool_backward", f"{name}_backward")

    def pooled(input: Tensor, return_indices: bool, *options: Any) -> Any:
        if return_indices or not _suits(input, axes):
            return NotImplemented
        results = forward(input.detach(), *options)
        if results is NotImplemented:
            return results
        options = _frozen(options)
        return _Pool.apply(input, results, lambda x: function(x, *options), backward)

    def adaptive(input: Tensor, output_size: _Sizes, return_indices: bool) -> Any:
        return pooled(input, return_indices, output_size)

    def sliding(
        input: Tensor,
        kernel_size: _Sizes,
        stride: _Sizes | None = None,
        padding: _Sizes = 0,
        dilation: _Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        return pooled(input, return_indices, kernel_size, stride, padding, dilation, ceil_mode)

    return adaptive if is_adaptive else sliding


def _average_formula(name: str, axes: int) -> Function:
    function, is_adaptive = getattr(F, name), name.startswith("adaptive")
    backward = kernel(f"{name[:-2]}_backward", f"{name}_backward")

    def pooled(input: Tensor, *options: Any) -> Any:
        if not _suits(input, axes):
            return NotImplemented
        options = _frozen(options)

        def pool(x: Tensor) -> Any:
            return function(x, *options[: 5 if axes == 1 else 6])  # It has no divisor to override.

        out = as_output(pool(input.detach()))
        if is_adaptive and out.shape[2:].numel() == 1:
            return _Mean.apply(input, (out,))
        return _Pool.apply(input, (out,), pool, lambda x, grad: backward(x, *options, grad))

    def adaptive(input: Tensor, output_size: _Sizes, out: None = None) -> Any:
        is_mean = output_size in (1, (1,) * axes, [1] * axes)  # Which torch does vectorize.
        if is_mean and input.numel() < FEWEST_ELEMENTS["others"]:
            return NotImplemented
        return pooled(input, output_size)

    def sliding(
        input: Tensor,
        kernel_size: _Sizes,
        stride: _Sizes | None = None,
        padding: _Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        out: None = None,
    ) -> Any:
        options = (padding, ceil_mode, count_include_pad, divisor_override)
        return pooled(input, kernel_size, () if stride is None else stride, *options)

    return adaptive if is_adaptive else sliding


FORMULAS = {
    (name := f"{prefix}{kind}_pool{axes}d"): formula(name, axes)
    for kind, formula in (("max", _max_formula), ("avg", _average_formula))
    for prefix in ("", "adaptive_")
    for axes in (1, 2, 3)
}
