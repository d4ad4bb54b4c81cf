"""The gradient of embedding. It is as large as the table, so it pays to reuse a cached buffer."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from remotetensor._torch.modes import disable_torch_function
from remotetensor.core.tensor import as_remote
from remotetensor.dispatch.autograd.support import Formula, as_output


class _Embedding(Formula):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.table_shape = weight.shape
        ctx.padding_idx = padding_idx
        return as_output(F.embedding(indices, weight, padding_idx))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (indices,) = ctx.saved_tensors
        table = as_remote(grad).new_zeros(ctx.table_shape)
        with disable_torch_function():
            table.index_add_(0, indices.reshape(-1), grad.reshape(indices.numel(), table.size(1)))
            if ctx.padding_idx is not None:
                table[ctx.padding_idx] = 0
        return None, table, None


def embedding(
    input: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    sparse: bool,
    **_: Any,
) -> Any:
    if sparse or scale_grad_by_freq:
        return NotImplemented
    return _Embedding.apply(input, weight, padding_idx)
