"""The gradient of cross-entropy. As in torch, the log-probabilities are kept and not the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.modes import without_gradients
from remotetensor.dispatch.autograd.activations import softmax_gradient
from remotetensor.dispatch.autograd.support import (
    gradients_in_torch,
    is_worth_a_kernel,
    runs_kernels,
    without_autocast,
)
from remotetensor.dispatch.kernels import kernel

# Below this Python's cost decides.
FEWEST_ELEMENTS = 1 << 16

_forward = kernel("cross_entropy_forward", "cross_entropy")
_backward = kernel("cross_entropy_backward", "cross_entropy_backward")


def _loss_gradient(
    grad: Tensor, logarithms: Tensor, target: Tensor, weight: Any, *rest: Any
) -> Any:
    if runs_kernels():
        found = _backward(logarithms, target, weight, *rest, grad)
        if found is not NotImplemented:
            return found
    options = dict(zip(("ignore_index", "reduction", "label_smoothing"), rest, strict=True))
    # Taken for logits, they differ from the real ones by a shift, which changes no gradient.
    return gradients_in_torch(
        lambda x: F.cross_entropy(x, target, weight, **options), [logarithms], [True], grad
    )[0]


class _CrossEntropy(torch.autograd.Function):
    """The log-probabilities are a second result, so that higher derivatives reach the logits."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, results: Callable[[], Any], labels: Any) -> Any:
        loss, logarithms = results()
        ctx.save_for_backward(logarithms, *labels[:2])
        ctx.options = labels[2:]
        ctx.set_materialize_grads(False)
        return loss, logarithms

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor | None, higher: Tensor | None) -> tuple[Any, None, None]:
        saved = ctx.saved_tensors
        result = None if grad is None else _loss_gradient(grad, *saved, *ctx.options)
        if higher is not None:
            more = softmax_gradient(higher, saved[0], logarithm=True)
            result = more if result is None else result + more
        return result, None, None


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **_: None,
) -> Any:
    suits = (
        input.dim() == 2
        and target.dtype == torch.int64
        and (weight is None or not weight.requires_grad)
        and is_worth_a_kernel(input, FEWEST_ELEMENTS, target, weight)
    )
    if not suits:
        return NotImplemented
    labels = target, weight, ignore_index, reduction, label_smoothing
    results = without_gradients(_forward, input, *labels)
    if results is NotImplemented:
        return results
    return _CrossEntropy.apply(input, lambda: results, labels)[0]
