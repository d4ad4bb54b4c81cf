"""Backward passes that stream a weight again. Autograd would keep every one on the device.

A streamed weight's own gradient is a plain tensor, in host memory unless its device is a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from remotetensor._torch import disable_torch_function
from remotetensor.core import factories
from remotetensor.core.tensor import RemoteTensor, as_remote
from remotetensor.dispatch.autograd.support import as_output

Product = Callable[..., Tensor]
"""Takes the weight on its device, and then the other operands that gradients involve."""


def streamed(product: Product, weight: Any, *inputs: Tensor) -> Tensor:
    with weight.whole().streamer.lock:
        with disable_torch_function():
            resident = weight.on_device()
        return product(resident, *inputs)


class StreamedProduct(torch.autograd.Function):
    """It is linear in its other operands, so unless the weight learns, zeros can stand for them."""

    @staticmethod
    def forward(ctx: Any, product: Product, weight: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weight, *(inputs if ctx.needs_input_grad[1] else ()))
        kind = weight.device.type
        ctx.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        # A saved view comes back as a new object, which is not of our class.
        ctx.product, ctx.weight, ctx.zeros = product, weight, [_zeros_like(x) for x in inputs]
        return as_output(streamed(product, weight, *inputs))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, *saved = ctx.saved_tensors  # It raises if the weight has been written to since.
        is_differentiated, needed = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with ctx.weight.whole().streamer.lock:
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                inputs = [x.view_as(x) for x in saved] or [zeros() for zeros in ctx.zeros]
                operands = [_Fetch.apply(ctx.weight), *inputs]
                result = ctx.product(*operands)
            wanted = [x for x, is_needed in zip(operands, needed, strict=True) if is_needed]
            grads = torch.autograd.grad(
                result, wanted, as_remote(grad), create_graph=is_differentiated
            )
        found = iter([_off_device(grads[0]), *grads[1:]] if needed[0] else grads)
        return None, *(next(found) if is_needed else None for is_needed in needed)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Any) -> Tensor:
        with disable_torch_function():
            return as_output(weight.on_device())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _off_device(grad)


class LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Callable[[], Tensor], table: Tensor, index: Tensor, *options: Any
    ) -> Tensor:
        ctx.save_for_backward(index)
        ctx.options, ctx.device = (len(table), *options), table.device
        return as_output(rows())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = (_off_device(x).to(ctx.device) for x in (grad, *ctx.saved_tensors))
        table = torch.ops.aten.embedding_backward(*operands, *ctx.options)
        return None, table, *(None for _ in ctx.options)


def _off_device(x: Tensor) -> Tensor:
    return as_remote(x).to_torch()  # type: ignore[attr-defined, no-any-return]


def _zeros_like(x: Tensor) -> Callable[[], Tensor]:
    options = {"dtype": x.dtype, "requires_grad": x.requires_grad}
    if isinstance(x, RemoteTensor):
        return partial(factories.zeros, x.shape, device=x.remote_device, **options)
    return partial(torch.zeros, x.shape, device=x.device, **options)
