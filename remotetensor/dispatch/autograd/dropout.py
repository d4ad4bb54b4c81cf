"""Dropout, with the random numbers that torch would draw. The mask is kept as bools."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from remotetensor._torch.modes import without_gradients
from remotetensor.dispatch.autograd.support import Formula, is_worth_a_kernel, runs_kernels
from remotetensor.dispatch.kernels import kernel

# Below this Python's cost decides.
FEWEST_ELEMENTS = 1 << 11

draw_and_drop = kernel("dropout_forward", "dropout")
_backward = kernel("dropout_backward", "dropout_backward")


def dropped(tensor: Tensor, kept: Tensor, rate: float) -> Tensor:
    """In torch's own steps, which are differentiable."""
    return tensor * kept.to(tensor.dtype).div_(1 - rate)


class _Dropout(Formula):
    @staticmethod
    def forward(ctx: Any, input: Tensor, results: Callable[[], Any], rate: float) -> Any:
        result, kept = results()
        ctx.save_for_backward(kept)
        ctx.rate = rate
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (kept,) = ctx.saved_tensors
        result = _backward(grad, kept, ctx.rate) if runs_kernels() else NotImplemented
        return dropped(grad, kept, ctx.rate) if result is NotImplemented else result, None, None


def dropout(input: Tensor, p: float, training: bool, inplace: bool = False) -> Any:
    """It also gets the calls that need no gradient."""
    draws = training and 0 < p < 1
    if inplace or not draws or not is_worth_a_kernel(input, FEWEST_ELEMENTS, in_half=True):
        return NotImplemented
    results = without_gradients(draw_and_drop, input, p)
    return results if results is NotImplemented else _Dropout.apply(input, lambda: results, p)
