"""Gradients of convolution.

On the CPU, float32 has a kernel for them. Otherwise they are made of other operations, which every
device has and which can be differentiated, or are left to torch where that is faster.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.tensors import is_legacy_batched
from remotetensor.backend import device_of
from remotetensor.core.tensor import as_remote
from remotetensor.dispatch.autograd.support import Formula, are_on_host, as_output, without_autocast
from remotetensor.dispatch.kernels import kernel

# Beyond this the patches leave the cache, and torch's kernel is the faster.
_MOST_PATCH_ELEMENTS = 1 << 23
# Fewer do not pay back the copying of the patches, unless that spares a trip to the host.
FEWEST_FILTERS = 128

_Sizes = int | Sequence[int]

_backward = kernel("convolution_backward", "convolution_backward")


def _has_kernel(input: Tensor, weight: Tensor) -> bool:
    return input.dtype is torch.float32 and are_on_host(input, weight)


def _is_torchs_best_case(input: Tensor, weight: Tensor, groups: int) -> bool:
    """Few channels in a group leave our tiles narrow, where torch has kernels made for them."""
    channels, taps = weight.size(1), weight.shape[2:].numel()
    multiply_adds = input.numel() * (len(weight) // max(groups, 1)) * taps
    if min(channels, len(weight) // max(groups, 1)) >= 32 or multiply_adds < 1 << 22:
        return False
    is_channels_last = weight.dim() > 3 and not (input.is_contiguous() and weight.is_contiguous())
    return taps <= 9 if is_channels_last else groups > 1 and channels >= 8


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


def _composed(grad: Tensor, input: Tensor, weight: Tensor, ctx: Any) -> list[Tensor | None]:
    needs_input, needs_weight = ctx.needs_input_grad[:2]
    grad_input = grad_weight = None
    if ctx.groups == 1 and weight.dim() < 5:
        grad_input = _input_gradient(grad, weight, ctx) if needs_input else None
        grad_weight = _weight_gradient(grad, input, weight, ctx) if needs_weight else None
    left = [needs_input and grad_input is None, needs_weight and grad_weight is None, False]
    if not any(left):
        return [grad_input, grad_weight]
    geometry = (ctx.stride, ctx.padding, ctx.dilation, False, [0] * len(ctx.stride), ctx.groups)
    rest = torch.ops.aten.convolution_backward(grad, input, weight, None, *geometry, left)
    return [rest[0] if left[0] else grad_input, rest[1] if left[1] else grad_weight]


def _gradients(grad: Tensor, input: Tensor, weight: Tensor, ctx: Any) -> list[Tensor | None]:
    needed = ctx.needs_input_grad[:2]
    if any(needed) and not torch.is_grad_enabled() and _has_kernel(input, weight):
        geometry = (ctx.stride, ctx.padding, ctx.dilation, ctx.groups)
        if (found := _backward(grad, input, weight, *geometry, *needed)) is not NotImplemented:
            return [found[0] if needed[0] else None, found[-1] if needed[1] else None]
    return _composed(grad, input, weight, ctx)


class _Convolution(Formula):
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
        return as_output(convolve(input, weight, bias, *geometry))

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad = as_remote(grad)
        grad_bias = grad.sum([0, *range(2, grad.dim())]) if ctx.needs_input_grad[2] else None
        return (*_gradients(grad, input, weight, ctx), grad_bias, None, None)


def _even_padding(
    mode: str, taps: Sequence[int], stride: list[int], dilation: list[int]
) -> list[int] | None:
    """What a named padding puts on either side. None if the sides differ, or if it is invalid."""
    if mode == "valid":
        return [0] * len(taps)
    reaches = [step * (count - 1) for count, step in zip(taps, dilation, strict=False)]
    is_even = mode == "same" and set(stride) == {1} and not any(reach % 2 for reach in reaches)
    return [reach // 2 for reach in reaches] if is_even else None


def _formula(convolve: Callable[..., Tensor], axes: int) -> Callable[..., Any]:
    def per_axis(sizes: _Sizes) -> list[int]:
        values: list[Any] = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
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
        if not input.dim() == weight.dim() == axes + 2 or not input.numel():
            return NotImplemented
        if _has_kernel(input, weight):
            if _is_torchs_best_case(input, weight, groups):
                return NotImplemented
        elif groups != 1 or axes == 3:
            return NotImplemented
        stride, dilation = per_axis(stride), per_axis(dilation)
        if isinstance(padding, str):
            margins = _even_padding(padding, weight.shape[2:], stride, dilation)
        else:
            margins = per_axis(padding)
        if margins is None:
            return NotImplemented
        geometry = (stride, margins, dilation, groups)
        return _Convolution.apply(input, weight, bias, convolve, geometry)

    return formula


conv1d = _formula(F.conv1d, 1)
conv2d = _formula(F.conv2d, 2)
conv3d = _formula(F.conv3d, 3)
