"""Gradient formulas, for the operations whose kernels should run in training too.

A formula takes the torch function's arguments, and may decline with NotImplemented. Any other
operation that needs a gradient falls back to torch. Backward passes are written in torch functions
on RemoteTensors, so they run natively, and are themselves differentiable.
"""

from collections.abc import Callable
from typing import Any

import torch

from remotetensor.autograd import attention, convolution, embedding, products
from remotetensor.torch_internals import saved_tensors_are_hooked

_Formula = Callable[..., Any]

_BY_OPERATION: dict[str, _Formula] = {
    "linear": products.linear,
    "matmul": products.matmul,
    "mm": products.mm,
    "bmm": products.bmm,
    "addmm": products.addmm,
    "conv1d": convolution.conv1d,
    "conv2d": convolution.conv2d,
    "embedding": embedding.embedding,
    "scaled_dot_product_attention": attention.scaled_dot_product_attention,
}


def _where_safe(formula: _Formula) -> _Formula:
    def run(*args: Any, **kwargs: Any) -> Any:
        # Checkpointing hooks the saved tensors and pairs those of two passes by position. Ours are
        # not in torch's order, and one of the passes may run in torch.
        if saved_tensors_are_hooked() or torch.is_inference_mode_enabled():
            return NotImplemented
        return formula(*args, **kwargs)

    return run


FORMULAS = {op: _where_safe(formula) for op, formula in _BY_OPERATION.items()}
