"""Gradient formulas, for the operations whose kernels should run in training too.

A formula takes the torch function's arguments, and may decline with NotImplemented. Any other
operation that needs a gradient falls back to torch. Backward passes are written in torch functions
on RemoteTensors, so they run natively, and are themselves differentiable.
"""

from typing import Any

from remotetensor.dispatch.autograd import attention, convolution, embedding, matmul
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
    "embedding": embedding.embedding,
    "scaled_dot_product_attention": attention.scaled_dot_product_attention,
}


def _where_safe(formula: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        return formula(*args, **kwargs) if formulas_are_safe() else NotImplemented

    return run


FORMULAS = {op: _where_safe(formula) for op, formula in _BY_OPERATION.items()}
