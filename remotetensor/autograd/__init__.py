"""Gradient formulas, for the operations whose kernels should run in training too.

A formula takes the torch function's arguments, and may decline with NotImplemented. Any other
operation that needs a gradient falls back to torch. Backward passes are written in torch functions
on RemoteTensors, so they run natively, and are themselves differentiable.
"""

from collections.abc import Callable
from typing import Any

from remotetensor.autograd import attention, convolution, embedding, products

FORMULAS: dict[str, Callable[..., Any]] = {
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
