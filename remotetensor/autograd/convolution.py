"""Gradients of convolution, each by whichever of our kernels and torch's is faster."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.autograd.operands import as_remote

_Sizes = int | Sequence[int]


def _input_gradient(grad: Tensor, weight: Tensor, ctx: Any) -> Tensor | None:
    """With a stride of one, it is a convolution by the mirrored filters, channels exchanged."""
    padding = [
        dilation * (size - 1) - pad
        for size, pad, dilation in zip(weight.shape[2:], ctx.padding, ctx.dilation, strict=True)
    ]
    if max(ctx.stride) > 1 or min(padding) < 0:
        return None
    filters = weight.unflatten(0, (ctx.groups, -1)).transpose(1, 2).flatten(0, 1)
    if max(weight.shape[2:]) > 1:
        filters = filters.as_subclass(Tensor).flip(*range(2, weight.dim()))
    result: Tensor = ctx.convolve(grad, filters, None, 1, padding, ctx.dilation, ctx.groups)
    return result


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        convolve: Callable[..., Tensor],
        geometry: tuple[Any, ...],
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.convolve = convolve
        ctx.stride, ctx.padding, ctx.dilation, ctx.groups = geometry
        return convolve(input, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad = as_remote(grad)
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_input = _input_gradient(grad, weight, ctx) if needs_input else None
        grad_bias = grad.sum([0, *range(2, grad.dim())]) if needs_bias else None
        left = [needs_input and grad_input is None, needs_weight, False]
        if not any(left):
            return grad_input, None, grad_bias, None, None
        geometry = (ctx.stride, ctx.padding, ctx.dilation, False, [0] * len(ctx.stride), ctx.groups)
        by_torch = torch.ops.aten.convolution_backward(grad, input, weight, None, *geometry, left)
        return by_torch[0] if left[0] else grad_input, by_torch[1], grad_bias, None, None


def _formula(convolve: Callable[..., Tensor], axes: int) -> Callable[..., Any]:
    def per_axis(sizes: _Sizes) -> list[int]:
        values = [sizes] if isinstance(sizes, int) else list(sizes)
        return values * axes if len(values) == 1 else values

    def formula(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: _Sizes = 1,
        padding: _Sizes | str = 0,
        dilation: _Sizes = 1,
        groups: int = 1,
    ) -> Any:
        if isinstance(padding, str) or input.dim() != axes + 2 or input.numel() == 0:
            return NotImplemented
        geometry = (per_axis(stride), per_axis(padding), per_axis(dilation), groups)
        return _Convolution.apply(input, weight, bias, convolve, geometry)

    return formula


conv1d = _formula(F.conv1d, 1)
conv2d = _formula(F.conv2d, 2)
