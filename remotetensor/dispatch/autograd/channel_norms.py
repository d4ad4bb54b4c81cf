"""Gradients of batch, group and instance norm, which differ only in what shares its statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function, without_gradients
from remotetensor.dispatch.autograd.support import (
    Formula,
    are_on_host,
    copy_to_keep,
    gradients_in_torch,
    without_autocast,
)
from remotetensor.dispatch.kernels import kernel

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_KINDS = ("batch", "group", "instance")
_forward = {kind: kernel("channel_norm", f"{kind}_norm") for kind in _KINDS}
_backward = {kind: kernel("channel_norm_backward", f"{kind}_norm_backward") for kind in _KINDS}

# From these sizes on the kernels pay back a formula's Python. Torch is slow at the statistics of
# planes, and quick with channels last, in groups and with running statistics.
FEWEST_ELEMENTS = {"planes": 1 << 15, "others": 1 << 18, "running": 1 << 20}


class _Settings(NamedTuple):
    kind: str
    groups: int
    eps: float


def _in_torch(
    settings: _Settings, running: tuple[Tensor, Tensor] | None
) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor]:
    kind, groups, eps = settings
    if kind == "group":
        return lambda input, weight, bias: torch.group_norm(input, groups, weight, bias, eps)
    function: Any = torch.batch_norm if kind == "batch" else torch.instance_norm
    mean, variance = running or (None, None)
    return lambda *operands: function(*operands, mean, variance, not running, 0.0, eps, False)


class _ChannelNorm(Formula):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        results: tuple[Tensor, Tensor, Tensor],
        settings: _Settings,
        is_running: bool,
    ) -> Tensor:
        out, mean, variance = results
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.settings, ctx.is_running = settings, is_running
        return out

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        found = NotImplemented
        if not torch.is_grad_enabled():
            found = _backward[ctx.settings.kind](
                input, *ctx.settings, weight, mean, variance, grad, ctx.is_running, needed[0]
            )
        if found is NotImplemented:
            bias = input.new_zeros(input.size(1)) if needed[2] else None  # No gradient reads it.
            function = _in_torch(ctx.settings, (mean, variance) if ctx.is_running else None)
            gradients = gradients_in_torch(function, (input, weight, bias), needed, grad)
        else:
            ordered = (found[-1], found[0], found[1])
            gradients = [x if wanted else None for x, wanted in zip(ordered, needed, strict=True)]
        return (*gradients, None, None, None)


def _suits(fewest_elements: int, input: Tensor, *others: Tensor | None) -> bool:
    is_wide = input.dtype in (torch.float32, torch.float64)
    return is_wide and input.numel() >= fewest_elements and are_on_host(input, *others)


def _contiguous(tensor: Tensor) -> Tensor:
    """As in torch, such a copy is what is kept, and the original stays writable."""
    with disable_torch_function():  # The user made no call that falls back.
        return tensor.contiguous()


def _normalize(
    settings: _Settings, input: Tensor, weight: Tensor | None, bias: Tensor | None, *running: Any
) -> Any:
    results = without_gradients(_forward[settings.kind], input, *settings, weight, bias, *running)
    if results is NotImplemented:
        return results
    return _ChannelNorm.apply(input, weight, bias, results, settings, False)


def _batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Any:
    running = (running_mean, running_var)
    is_planar = input.dim() > 2 and input.is_contiguous()
    fewest = FEWEST_ELEMENTS["running" if not training else "planes" if is_planar else "others"]
    if not _suits(fewest, input, weight, bias, *running):
        return NotImplemented
    if any(x is not None and x.requires_grad for x in running):
        return NotImplemented
    settings = _Settings("batch", 0, eps)
    if training:
        return _normalize(settings, input, weight, bias, *running, momentum)
    if running_mean is None or running_var is None or eps <= 0:
        return NotImplemented
    out = without_gradients(
        torch.batch_norm, input, weight, bias, *running, False, momentum, eps, False
    )
    return _ChannelNorm.apply(input, weight, bias, (out, *running), settings, True)


def batch_norm(*args: Any, **kwargs: Any) -> Any:
    """F.batch_norm hands on the statistics by position, and the rest by name."""
    if len(args) == 3 and "cudnn_enabled" not in kwargs:
        return _batch_norm(args[0], running_mean=args[1], running_var=args[2], **kwargs)
    return _batch_norm(*args, **kwargs)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> Any:
    if not _suits(FEWEST_ELEMENTS["others"], input, weight, bias):
        return NotImplemented
    channels_last = _CHANNELS_LAST.get(input.dim())
    if channels_last is None or input.stride(1) > input.stride(-1):
        input = _contiguous(input)
    elif not (input.is_contiguous() or input.is_contiguous(memory_format=channels_last)):
        return NotImplemented  # Torch keeps a copy, in a layout that it guesses.
    weight = None if weight is None else _contiguous(weight)
    return _normalize(_Settings("group", num_groups, eps), input, weight, bias)


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Any:
    has_own_statistics = use_input_stats and running_mean is None and running_var is None
    if not has_own_statistics or not _suits(FEWEST_ELEMENTS["planes"], input, weight, bias):
        return NotImplemented
    weight = None if weight is None else copy_to_keep(weight)  # Torch repeats it for each sample.
    return _normalize(_Settings("instance", 0, eps), _contiguous(input), weight, bias)
