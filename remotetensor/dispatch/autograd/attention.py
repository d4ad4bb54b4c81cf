"""The gradient of attention. The weights are not kept: the backward pass works them out again."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.core.tensor import as_remote
from remotetensor.dispatch.autograd.support import as_output, without_autocast

# Where this beats torch. With fewer scores Python's cost decides; more leave the cache.
SCORES_WORTH_IT = range(1 << 19, 1 << 21)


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


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.causal, ctx.scale = causal, scale
        return as_output(
            F.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=scale)
        )

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        grad = as_remote(grad)
        weights = _weights(as_remote(query), key, mask, ctx.causal, ctx.scale)
        weighted = grad.matmul(value.transpose(-1, -2)) * weights
        grad_scores = weighted.addcmul(weights, weighted.sum(-1, keepdim=True), value=-1)
        return (
            grad_scores.matmul(key) * ctx.scale,
            grad_scores.transpose(-1, -2).matmul(query) * ctx.scale,
            weights.transpose(-1, -2).matmul(grad),
            None,
            None,
            None,
        )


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
    suits = (
        dropout_p == 0
        and query.dtype in (torch.float32, torch.float64)
        and query.dim() == key.dim() >= 3
        and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
        and (attn_mask is None or not (attn_mask.requires_grad or is_causal))
        and query.size(-1) > 0
        and query.shape[:-1].numel() * key.size(-2) in SCORES_WORTH_IT
    )
    if not suits:
        return NotImplemented
    scale = 1 / math.sqrt(query.size(-1)) if scale is None else scale
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.clone()  # torch saves a copy too, so callers reuse theirs.
    return _Attention.apply(query, key, value, attn_mask, is_causal, scale)
