"""Gradients of linear and the matmuls."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from remotetensor.core.tensor import as_remote
from remotetensor.dispatch.autograd.support import Formula, as_output


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.size(-1))


class _Matmul(Formula):
    """a @ b + bias, or a @ b.T + bias if `transposed`, for a and b of two dimensions or more."""

    @staticmethod
    def forward(
        ctx: Any,
        compute: Callable[[], Tensor],
        transposed: bool,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        # As in torch, an operand is kept only for the other's gradient.
        needs_a, needs_b = ctx.needs_input_grad[2:4]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.transposed = transposed
        ctx.b_is_matrix = b.dim() == 2
        ctx.b_has_rows = b.stride(-1) == 1
        return as_output(compute())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad = as_remote(grad)
        grad_a = grad_b = grad_bias = None
        if b is not None:
            grad_a = grad.matmul(b if ctx.transposed else b.transpose(-1, -2))
        if a is not None:
            left, right = (_as_rows(a), _as_rows(grad)) if ctx.b_is_matrix else (a, grad)
            # It is made in b's own layout, or accumulating it would cost a copy.
            if ctx.transposed == ctx.b_has_rows:
                left, right = right, left
            grad_b = left.transpose(-1, -2).matmul(right)
            grad_b = grad_b if ctx.b_has_rows else grad_b.transpose(-1, -2)
        if ctx.needs_input_grad[4]:
            grad_bias = _as_rows(grad).sum(0)
        # Autograd sums over the dimensions that were broadcast.
        return None, None, grad_a, grad_b, grad_bias


def _needs_copying(input: Tensor) -> bool:
    return input.dim() > 2 and not input.is_contiguous()


def _by_rows(formula: Callable[..., Tensor], input: Tensor, *operands: Tensor | None) -> Any:
    """Saves the copy that the matmul needs anyway, as torch does: the input stays writable."""
    return formula(_as_rows(input), *operands).unflatten(0, input.shape[:-1])


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, out: None = None) -> Any:
    if input.dim() == 0 or weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return NotImplemented
    if input.dim() == 1:
        return linear(input.unsqueeze(0), weight, bias).squeeze(0)
    if _needs_copying(input):
        return _by_rows(linear, input, weight, bias)
    return _Matmul.apply(lambda: F.linear(input, weight, bias), True, input, weight, bias)


def matmul(input: Tensor, other: Tensor, out: None = None) -> Any:
    if input.dim() == 0 or other.dim() == 0:
        return NotImplemented
    if other.dim() == 1:
        return matmul(input, other.unsqueeze(1)).squeeze(-1)
    if input.dim() == 1:
        return matmul(input.unsqueeze(0), other).squeeze(-2)
    if other.dim() == 2 and _needs_copying(input):
        return _by_rows(matmul, input, other)
    return _Matmul.apply(lambda: input.matmul(other), False, input, other, None)


def _fixed_rank(multiply: Callable[[Tensor, Tensor], Tensor], rank: int) -> Callable[..., Any]:
    def formula(input: Tensor, mat2: Tensor, out: None = None) -> Any:
        if input.dim() != rank or mat2.dim() != rank:
            return NotImplemented
        return _Matmul.apply(lambda: multiply(input, mat2), False, input, mat2, None)

    return formula


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: None = None
) -> Any:
    if (beta, alpha) != (1, 1) or (input.dim(), mat1.dim(), mat2.dim()) != (1, 2, 2):
        return NotImplemented
    return _Matmul.apply(lambda: input.addmm(mat1, mat2), False, mat1, mat2, input)


mm = _fixed_rank(torch.mm, 2)
bmm = _fixed_rank(torch.bmm, 3)
