"""Gradient formulas, for the operations whose kernels should run in training too.

A formula takes the torch function's arguments, and may decline with NotImplemented. Any other
operation that needs a gradient falls back to torch. A backward pass is written in torch functions
on RemoteTensors, which run natively and are differentiable, or has a kernel of its own and such
functions to fall back on.
"""

from typing import Any

from remotetensor.dispatch.autograd import (
    activations,
    attention,
    channel_norms,
    convolution,
    dropout,
    embedding,
    losses,
    matmul,
    norms,
    pooling,
)
from remotetensor.dispatch.autograd.support import formulas_are_safe
from remotetensor.dispatch.call_info import Function

_BY_OPERATION: dict[str, Function] = {
    "linear": matmul.linear,
    "matmul": matmul.matmul,
    "mm": matmul.mm,
    "bmm": matmul.bmm,
    "addmm": matmul.addmm,
    "conv1d": convolution.conv1d,
    "conv2d": convolution.conv2d,
    "conv3d": convolution.conv3d,
    "batch_norm": channel_norms.batch_norm,
    "group_norm": channel_norms.group_norm,
    "instance_norm": channel_norms.instance_norm,
    **pooling.FORMULAS,
    "embedding": embedding.embedding,
    "scaled_dot_product_attention": attention.scaled_dot_product_attention,
    "layer_norm": norms.layer_norm,
    "rms_norm": norms.rms_norm,
    "dropout": dropout.dropout,
    "cross_entropy": losses.cross_entropy,
    **activations.FORMULAS,
}


def _where_safe(formula: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        return formula(*args, **kwargs) if formulas_are_safe() else NotImplemented

    return run


FORMULAS = {op: _where_safe(formula) for op, formula in _BY_OPERATION.items()}
