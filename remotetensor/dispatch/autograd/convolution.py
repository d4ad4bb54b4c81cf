"""Gradients of convolution, each by whichever of our kernels and torch's is faster."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.tensors import is_legacy_batched
from remotetensor.backend import device_of
from remotetensor.core.tensor import as_remote
from remotetensor.dispatch.autograd.support import as_output, without_autocast

# Beyond this the patches leave the cache, and torch's kernel is the faster.
_MOST_PATCH_ELEMENTS = 1 << 23
# Fewer do not pay back the copying of the patches, unless that spares a trip to the host.
FEWEST_FILTERS = 128

_Sizes = int | Sequence[int]


def _input_gradient(grad: Tensor, weight: Tensor, ctx: Any) -> Tensor | None:
    """With a stride of one, it is a convolution by the mirrored filters, channels exchanged."""
    padding = [
        dilation * (size - 1) - pad
        for size, pad, dilation in zip(weight.shape[2:], ctx.padding, ctx.dilation, strict=True)
    ]
    if max(ctx.stride) > 1 or min(padding) < 0:
        return None
    filters = weight.transpose(0, 1)
    if max(weight.shape[2:]) > 1:
        filters = filters.as_subclass(Tensor).flip(*range(2, weight.dim()))
    result: Tensor = ctx.convolve(grad, filters, None, 1, padding, ctx.dilation)
    return result


def _weight_gradient(grad: Tensor, input: Tensor, weight: Tensor, ctx: Any) -> Tensor | None:
    """The output's gradient times the input's patches, laid out channels-last to copy quickly."""
    positions = grad.numel() // len(weight)
    if positions * weight.shape[1:].numel() > _MOST_PATCH_ELEMENTS or is_legacy_batched(grad):
        return None
    if len(weight) < FEWEST_FILTERS and device_of(input).is_host:
        return None
    source = as_remote(input).movedim(1, -1)
    sizes = list(zip(source.shape[1:-1], ctx.padding, strict=True))
    patches = source.new_zeros(len(source), *(n + 2 * pad for n, pad in sizes), source.size(-1))
    patches[(slice(None), *(slice(pad, pad + n) for n, pad in sizes))].copy_(source)
    for axis, taps in enumerate(weight.shape[2:]):
        step = ctx.dilation[axis]
        patches = patches.unfold(1 + axis, step * (taps - 1) + 1, ctx.stride[axis])[..., ::step]
    patches = patches.movedim(1 + len(sizes), -1).contiguous()
    filters = grad.transpose(0, 1).contiguous().view(len(weight), -1)
    product = filters.matmul(patches.view(filters.size(1), -1))
    result = product.view(len(weight), *weight.shape[2:], -1).movedim(-1, 1)
    return result.clone(memory_format=torch.contiguous_format)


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
        ctx.stride, ctx.padding, ctx.dilation = geometry
        return as_output(convolve(input, weight, bias, *geometry))

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad = as_remote(grad)
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_input = _input_gradient(grad, weight, ctx) if needs_input else None
        grad_bias = grad.sum([0, *range(2, grad.dim())]) if needs_bias else None
        grad_weight = _weight_gradient(grad, input, weight, ctx) if needs_weight else None
        left = [needs_input and grad_input is None, needs_weight and grad_weight is None, False]
        if any(left):
            geometry = (ctx.stride, ctx.padding, ctx.dilation, False, [0] * len(ctx.stride), 1)
            rest = torch.ops.aten.convolution_backward(grad, input, weight, None, *geometry, left)
            grad_input = rest[0] if left[0] else grad_input
            grad_weight = rest[1] if left[1] else grad_weight
        return grad_input, grad_weight, grad_bias, None, None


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
        # With groups, torch is the faster over both passes.
        if groups != 1 or isinstance(padding, str) or input.dim() != axes + 2 or not input.numel():
            return NotImplemented
        geometry = (per_axis(stride), per_axis(padding), per_axis(dilation))
        return _Convolution.apply(input, weight, bias, convolve, geometry)

    return formula


conv1d = _formula(F.conv1d, 1)
conv2d = _formula(F.conv2d, 2)
