"""The gradient of attention. The weights are not kept: the backward pass works them out again."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.modes import without_gradients
from remotetensor._torch.tensors import fuses_attention
from remotetensor.core.tensor import as_remote
from remotetensor.dispatch.autograd.dropout import dropped
from remotetensor.dispatch.autograd.support import (
    Formula,
    are_on_host,
    as_output,
    copy_to_keep,
    runs_kernels,
    without_autocast,
)
from remotetensor.dispatch.kernels import kernel

# With fewer, Python costs more than torch's fused kernel. That takes no dropout.
FEWEST_SCORES = 1 << 13
# Another device composes the backward pass, and holds all the scores several times over.
SCORES_OFF_HOST = range(1 << 19, 1 << 21)

_forward = kernel("attention_forward", "scaled_dot_product_attention")
_backward = kernel("attention_backward", "scaled_dot_product_attention_backward")


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = query.matmul(key.transpose(-1, -2)) * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril_()
    if mask is None:
        return scores.softmax(-1)
    scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    hidden = scores.detach().amax(-1, keepdim=True) == -math.inf
    if not hidden.any():
        return scores.softmax(-1)
    return scores.masked_fill(hidden, 0).softmax(-1).masked_fill(hidden, 0)


def _composed_gradients(grad: Tensor, saved: Any, rate: float, causal: bool, scale: float) -> Any:
    """Differentiable, and for any device."""
    query, key, value, mask, kept = saved
    group = query.size(-3) // key.size(-3)
    if group > 1:
        key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    weights = _weights(as_remote(query), key, mask, causal, scale)
    used = weights if kept is None else dropped(weights, kept, rate)
    weighted = grad.matmul(value.transpose(-1, -2)) * used
    grad_scores = weighted.addcmul(weights, weighted.sum(-1, keepdim=True), value=-1)
    shared = [
        grad_scores.transpose(-1, -2).matmul(query) * scale,
        used.transpose(-1, -2).matmul(grad),
    ]
    if group > 1:
        shared = [x.view(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3) for x in shared]
    return grad_scores.matmul(key) * scale, *shared, grad_scores


class _Attention(Formula):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        results: Callable[[], Any],
        options: tuple[Any, ...],
    ) -> Any:
        result, *kept = results()
        ctx.save_for_backward(query, key, value, mask, kept[0] if kept else None)
        ctx.options = options
        return as_output(result)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *operands, kept = saved = ctx.saved_tensors
        needs_mask = ctx.needs_input_grad[3]
        found: Any = NotImplemented
        if runs_kernels() and are_on_host(grad, *operands):
            found = _backward(*operands, *ctx.options, grad, kept, needs_mask)
        if found is NotImplemented:
            found = _composed_gradients(as_remote(grad), saved, *ctx.options[:3])
        # Autograd sums over the dimensions in which the mask was broadcast.
        return *found[:3], found[3] if needs_mask else None, None, None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """With dropout, it also gets the calls that need no gradient."""
    suits = (
        query.dtype in (torch.float32, torch.float64)
        and query.dim() == key.dim() >= 3
        and query.shape[:-3] == key.shape[:-3]
        and key.shape[:-2] == value.shape[:-2]
        and (enable_gqa or query.size(-3) == key.size(-3))
        and (attn_mask is None or not is_causal)
        and query.numel() > 0
        and key.numel() > 0
        and 0 <= dropout_p < 1
    )
    if not suits:
        return NotImplemented
    trains_mask = attn_mask is not None and attn_mask.requires_grad
    # Torch then takes its slow, unfused way, whose result is contiguous.
    unfused = dropout_p > 0 or trains_mask
    scores = query.shape[:-1].numel() * key.size(-2)
    if are_on_host(query, key, value, attn_mask):
        if not unfused and scores < FEWEST_SCORES:
            return NotImplemented
    elif unfused or scores not in SCORES_OFF_HOST:
        return NotImplemented

    scale = 1 / math.sqrt(query.size(-1)) if scale is None else scale
    operands = query, key, value, attn_mask
    options = dropout_p, is_causal, scale, enable_gqa
    if unfused:
        results = without_gradients(_forward, *operands, *options)
    else:
        attend = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=enable_gqa)
        results = (without_gradients(attend, *operands, 0.0, is_causal),)
    if results is NotImplemented:
        return results
    if not torch.is_grad_enabled():
        return results[0]
    # Only torch's fused kernel keeps the operands themselves, and it too converts a bool mask.
    if unfused or not fuses_attention(*operands, is_causal, enable_gqa):
        query, key, value = map(copy_to_keep, (query, key, value))
        attn_mask = None if attn_mask is None else copy_to_keep(attn_mask)
    elif attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = copy_to_keep(attn_mask)
    return _Attention.apply(query, key, value, attn_mask, lambda: results, options)
