"""Gradients of layer norm and RMS norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from remotetensor.dispatch.autograd.support import (
    Formula,
    as_output,
    copy_to_keep,
    gradients_in_torch,
    is_worth_a_kernel,
    runs_kernels,
    without_autocast,
)
from remotetensor.dispatch.kernels import kernel

# Below these sizes Python's cost decides. Torch composes an RMS norm of six operations.
FEWEST_ELEMENTS = {"layer_norm": 1 << 17, "rms_norm": 1}
# In a shorter row of a layer norm, adding up the lanes takes most of the time.
SHORTEST_ROW = 32

_backward = {name: kernel("norm_backward", f"{name}_backward") for name in FEWEST_ELEMENTS}


def _normalize(
    name: str, shape: Sequence[int], eps: float, input: Tensor, weight: Any, bias: Any
) -> Tensor:
    if name == "rms_norm":
        return torch.rms_norm(input, shape, weight, eps)
    return torch.layer_norm(input, shape, weight, bias, eps)


class _Norm(Formula):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, options: Any
    ) -> Tensor:
        ctx.save_for_backward(input, weight, bias)
        name, shape, eps = ctx.options = options
        return as_output(_normalize(name, shape, eps, input, weight, bias))

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, _ = saved = ctx.saved_tensors
        name, shape, eps = ctx.options
        needed = ctx.needs_input_grad[:3]
        found: Any = NotImplemented
        if runs_kernels():
            centered, parameters = name == "layer_norm", needed[1] or needed[2]
            found = _backward[name](grad, input, shape, weight, eps, centered, parameters)
        if found is NotImplemented:
            found = gradients_in_torch(lambda *x: _normalize(*ctx.options, *x), saved, needed, grad)
        return *(found[i] if wanted else None for i, wanted in enumerate(needed)), None


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    suits = (
        is_worth_a_kernel(input, FEWEST_ELEMENTS["layer_norm"])
        and isinstance(normalized_shape, list | tuple)
        and math.prod(normalized_shape) >= SHORTEST_ROW
    )
    if not suits:
        return NotImplemented
    return _Norm.apply(input, weight, bias, ("layer_norm", tuple(normalized_shape), eps))


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    suits = (
        input.requires_grad  # Otherwise torch keeps neither it nor the weight.
        and is_worth_a_kernel(input, FEWEST_ELEMENTS["rms_norm"], in_half=True)
        and isinstance(normalized_shape, list | tuple)
        and (weight is None or weight.dtype == input.dtype)
    )
    if not suits:
        return NotImplemented
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    if input.dtype.itemsize < 4:
        input = copy_to_keep(input)  # Torch keeps a widened copy.
    return _Norm.apply(input, weight, None, ("rms_norm", tuple(normalized_shape), eps))
